"""Turns what a caller sent into requests. It touches no engine state, so any thread may call it."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.core.beams import BeamSearch
from jaxserve.core.prompt import Prompt, PromptScores
from jaxserve.core.request import Request
from jaxserve.engine.delivery import text_stream
from jaxserve.engine.loras import LoRARequests, LoRAStore
from jaxserve.engine.offload import stop_if_cancelled
from jaxserve.engine.rules import Params, RuleBuilder, Rules, require_codec
from jaxserve.lora.request import LoRARequest
from jaxserve.runtime.geometry import Geometry
from jaxserve.sampling_params import RequestOutputKind
from jaxserve.text.codec import Codec
from jaxserve.text.reasoning import Phase, phase_after
from jaxserve.text.thinking import Thinking
from jaxserve.validation import check_salt, check_text, check_token_ids
from jaxserve.vision.parts import as_list, pictures_in
from jaxserve.vision.prompts import VisionPrompts

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "cache_salt",
)


class _Input(NamedTuple):
    """A checked prompt, and the text that it came as."""

    prompt: Prompt
    text: str | None


class Intake:
    def __init__(
        self, geometry: Geometry, codec: Codec | None, config: EngineConfig, loras: LoRAStore
    ) -> None:
        self._loras = loras
        self._geometry = geometry
        self._codec = codec
        self._vocab_size = geometry.model.vocab_size
        self._seeds = random.Random(None if config.seed is None else str(config.seed))
        self._ids = itertools.count()
        if codec:
            codec.max_model_len = geometry.max_model_len
        self._rules = RuleBuilder(geometry, codec, config)

        self._vision = None
        if geometry.images:
            self._vision = VisionPrompts(
                geometry.images, codec, config.max_image_pixels, geometry.max_model_len
            )
        else:
            _refuse_image_options(config.mm_processor_kwargs)

    def requests(
        self,
        prompts: Sequence[Any],
        params: Sequence[Params],
        output_kind: RequestOutputKind | None,
        lora_request: LoRARequests = None,
    ) -> list[Request]:
        """One request for each prompt, or a `ValueError` and none at all.

        An `output_kind` replaces that of the params.
        """
        if len(params) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(params)} sets of params")
        distinct = {id(given): given for given in params}
        rules_by_id = {
            key: self._rules.build(given, output_kind) for key, given in distinct.items()
        }
        loras = self._loras.for_prompts(lora_request, len(prompts))
        several = len(prompts) > 1
        # Equal prompts become one object, whose sequences then share pages as samples do.
        known: dict[tuple[bytes, int | None], Prompt] = {}
        checked = []
        limits = [rules_by_id[id(given)].params.truncate_prompt_tokens for given in params]
        for index, read in enumerate(self._readers(prompts, limits)):
            stop_if_cancelled()
            rules = rules_by_id[id(params[index])]
            try:
                prompt, text = read()
                max_tokens = self._max_tokens(prompt, rules)
            except ValueError as error:
                where = f"prompt {index}: " if several else ""
                raise ValueError(f"{where}{error}") from None
            lora, prompt.adapter = loras[index]
            top = rules.params.prompt_logprobs
            if top is not None:
                prompt.scores = PromptScores(top, self._geometry.page_size)
            if several and rules.beam is None:
                prompt = known.setdefault((prompt.fingerprint(), top), prompt)
            checked.append((prompt, text, rules, max_tokens, lora))
        # Seeds are drawn only now, so that a refused call does not change later answers.
        return [self._request(*parts) for parts in checked]

    def chat_prompt(
        self, messages: Any, mm_processor_kwargs: Any = None, must_fit: bool = False, **options: Any
    ) -> dict[str, Any]:
        codec = self.codec("chat")
        text = codec.render_chat(messages, **options)
        # The template writes any special tokens itself.
        ids = codec.encode_prompt("messages", text, add_special_tokens=False, must_fit=must_fit)
        prompt: dict[str, Any] = {"prompt": text, "prompt_token_ids": ids}
        pictures = pictures_in(messages)
        if pictures:
            prompt["multi_modal_data"] = pictures
        if mm_processor_kwargs is not None:
            prompt["mm_processor_kwargs"] = mm_processor_kwargs
        return prompt

    def token_ids(self, field: str, ids: Any) -> np.ndarray:
        return check_token_ids(field, ids, self._vocab_size)

    def codec(self, purpose: str) -> Codec:
        return require_codec(self._codec, purpose)

    def _request(
        self,
        prompt: Prompt,
        text: str | None,
        rules: Rules,
        max_tokens: int,
        lora: LoRARequest | None,
    ) -> Request:
        params = rules.params
        request = Request(str(next(self._ids)), prompt, text, params, rules.constraints, max_tokens)
        request.lora_request = lora
        request.lists_survivors = self._geometry.lists_survivors and params.temperature > 0
        request.beams = BeamSearch(rules.beam) if rules.beam else None
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        phase = Phase.AFTER
        if rules.thinking:
            phase = phase_after(prompt.tokens, rules.thinking.markers, rules.thinking.codec)
        # Without stop strings, nobody needs text before the output is read.
        empty = text_stream(self.codec("stop"), request) if params.stop else None
        for _ in range(params.n):
            stream = empty.copy() if empty else None
            thinking = Thinking(rules.thinking, phase) if rules.thinking else None
            grammar = rules.grammar.copy(thinking) if rules.grammar else None
            request.add_sequence(seed, stream, grammar)
        return request

    def _readers(
        self, prompts: Sequence[Any], limits: list[int | None]
    ) -> list[Callable[[], _Input]]:
        """For each prompt, a call that returns it checked, or raises what is wrong with it."""
        readers: list[Callable[[], _Input]] = [
            partial(self._read, given, limit) for given, limit in zip(prompts, limits, strict=True)
        ]
        with_images = [
            index
            for index, given in enumerate(prompts)
            if isinstance(given, Mapping) and "multi_modal_data" in given
        ]
        if len(with_images) > 1:
            # Pillow and hashlib release the GIL, so threads read images in parallel.
            with ThreadPoolExecutor(8, "jaxserve-images") as pool:
                for index in with_images:
                    readers[index] = pool.submit(readers[index]).result
        return readers

    def _read(self, given: Any, limit: int | None) -> _Input:
        """`limit` is the request's `truncate_prompt_tokens`."""
        fields = _prompt_fields(given)
        text = fields.get("prompt")
        ids = fields.get("prompt_token_ids")
        if ids is None:
            if text is None:
                raise ValueError("a prompt needs prompt or prompt_token_ids")
            ids = self.codec("a text prompt").encode_prompt("prompt", text, must_fit=not limit)
        if text is not None:
            text = check_text("prompt", text)
        if not limit and isinstance(ids, Sequence) and not isinstance(ids, str | bytes):
            self._check_fits(len(ids))  # before they are copied
        tokens = self.token_ids("prompt_token_ids", ids)
        if not len(tokens):
            raise ValueError("the prompt is empty; it needs at least one token")
        salt = check_salt(fields.get("cache_salt"))
        pictures = fields.get("multi_modal_data")
        if limit:
            if _has_pictures(pictures):
                raise ValueError("truncate_prompt_tokens: it could cut an image; leave it out")
            kept = self._geometry.max_model_len if limit == -1 else limit
            tokens = tokens[-kept:].copy()
        if self._vision:
            options = fields.get("mm_processor_kwargs")
            return _Input(self._vision.build(tokens, pictures, options, salt), text)
        if _has_pictures(pictures):
            raise ValueError("multi_modal_data was given, but this model takes only text")
        _refuse_image_options(fields.get("mm_processor_kwargs"))
        return _Input(Prompt(tokens, salt), text)

    def _check_fits(self, length: int) -> None:
        if length > self._geometry.max_model_len:
            raise ValueError(
                f"the prompt has {length} tokens, more than max_model_len="
                f"{self._geometry.max_model_len}; shorten it, or raise max_model_len"
            )

    def _max_tokens(self, prompt: Prompt, rules: Rules) -> int:
        """How many tokens the request may draw. It is refused if it could never finish."""
        max_model_len = self._geometry.max_model_len
        params = rules.params
        self._check_fits(prompt.length)
        # The last token's KV is never stored, so even the longest prompt may draw one.
        room = max(1, max_model_len - prompt.length)
        if params.min_tokens > room:
            raise ValueError(
                f"min_tokens={params.min_tokens} does not fit: after this prompt, "
                f"max_model_len={max_model_len} leaves room for {room}"
            )
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        if rules.beam:
            self._check_beams_fit(prompt, rules.beam.beam_width, max_tokens)
        return max_tokens

    def _check_beams_fit(self, prompt: Prompt, width: int, max_tokens: int) -> None:
        """The beams of a search run together, so all must fit an empty engine at once."""
        geometry = self._geometry
        if width > geometry.max_sequences:
            raise ValueError(f"beam_width={width} exceeds max_num_seqs={geometry.max_sequences}")
        shared = (prompt.length - 1) // geometry.page_size
        longest = math.ceil((prompt.length + max_tokens - 1) / geometry.page_size)
        pages = shared + width * (longest - shared)
        if pages > geometry.pages:
            raise ValueError(
                f"beam_width={width} with max_tokens={max_tokens} may need {pages} KV pages, "
                f"and there are {geometry.pages}; lower either"
            )


def _prompt_fields(given: Any) -> Mapping[str, Any]:
    if isinstance(given, str):
        return {"prompt": given}
    if not isinstance(given, Mapping):
        if hasattr(given, "__len__"):
            return {"prompt_token_ids": given}
        raise ValueError(
            "a prompt must be a string, token ids, or a dict with prompt or prompt_token_ids, "
            f"not {type(given).__name__}"
        )
    for key in given:
        if key not in _PROMPT_KEYS:
            raise ValueError(f"a prompt has no {key!r}; it takes {', '.join(_PROMPT_KEYS)}")
    return given


def _has_pictures(pictures: Any) -> bool:
    kinds = pictures.values() if isinstance(pictures, Mapping) else [pictures]
    return any(as_list("image", kind) for kind in kinds)


def _refuse_image_options(options: Any) -> None:
    values = options.values() if isinstance(options, Mapping) else [options]
    if any(value is not None for value in values):
        raise ValueError("mm_processor_kwargs: this model takes only text; leave them out")
