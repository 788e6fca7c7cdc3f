"""Turns what a caller sent into requests. It touches no engine state, so any thread may call it."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.core.beams import BeamSearch
from jaxserve.core.constraints import Constraints
from jaxserve.core.prompt import Prompt, PromptScores
from jaxserve.core.request import Request
from jaxserve.engine.delivery import text_stream
from jaxserve.engine.loras import LoRARequests, LoRAStore
from jaxserve.engine.offload import stop_if_cancelled
from jaxserve.lora.request import LoRARequest
from jaxserve.runtime.geometry import Geometry
from jaxserve.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from jaxserve.text.codec import Codec
from jaxserve.text.grammar import Grammar, Grammars, names_text
from jaxserve.text.reasoning import THINK, Phase, find_markers, phase_after
from jaxserve.text.thinking import Thinking, ThinkingRule
from jaxserve.validation import check_beam, check_salt, check_sampling, check_text, check_token_ids
from jaxserve.vision.parts import as_list, pictures_in
from jaxserve.vision.prompts import VisionPrompts

Params = SamplingParams | BeamSearchParams
_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "cache_salt",
)


@dataclass(frozen=True)
class _Rules:
    """A checked snapshot of one params object, shared by all the prompts that came with it."""

    params: SamplingParams
    beam: BeamSearchParams | None
    constraints: Constraints
    grammar: Grammar | None
    thinking: ThinkingRule | None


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
        self._reasoning_parser = config.reasoning_parser

        eos_ids = set(geometry.model.eos_token_ids)
        if codec and codec.eos_token_id is not None:
            eos_ids.add(codec.eos_token_id)
        self._eos_ids = {token for token in eos_ids if token < self._vocab_size}
        self._grammars = None
        if codec:
            codec.max_model_len = geometry.max_model_len
            timed = not config.spans_processes
            self._grammars = Grammars(codec, self._vocab_size, self._eos_ids, timed)

        self._vision = None
        self._never_sampled: tuple[int, ...] = ()
        if images := geometry.images:
            self._vision = VisionPrompts(
                images, codec, config.max_image_pixels, geometry.max_model_len
            )
            if not config.allow_vision_tokens:
                self._never_sampled = images.tower.reserved_token_ids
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
        rules_by_id = {key: self._rules(given, output_kind) for key, given in distinct.items()}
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
        if self._codec is None:
            raise ValueError(f"{purpose} needs a tokenizer, but skip_tokenizer_init is set")
        return self._codec

    def _request(
        self,
        prompt: Prompt,
        text: str | None,
        rules: _Rules,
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

    # Params

    def _rules(self, given: Params, output_kind: RequestOutputKind | None) -> _Rules:
        beam = None
        if isinstance(given, BeamSearchParams):
            beam = check_beam(given)
            given = _as_sampling_params(beam)
        params = check_sampling(given, self._vocab_size, self._geometry.max_logprobs)
        if output_kind is not None:
            params.output_kind = output_kind
        self._check_biases(params)
        self._check_mask_is_bounded(params)
        phrases = self._banned_phrases(params)
        if params.stop:
            self.codec("stop")
        stop_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self._eos_ids
        thinking = self._thinking_rule(params, phrases)
        grammar = None
        if params.structured_outputs or thinking:
            self.codec("structured_outputs")
            assert self._grammars
            grammar = self._grammars.compile(params.structured_outputs)
            grammar.prolong(params.min_tokens, stop_ids)
        constraints = Constraints(
            self._vocab_size,
            stop_ids=stop_ids,
            min_tokens=0 if params.structured_outputs else params.min_tokens,
            phrases=phrases,
            allowed=params.allowed_token_ids,
        )
        return _Rules(params, beam, constraints, grammar, thinking)

    def _thinking_rule(
        self, params: SamplingParams, phrases: list[tuple[int, ...]]
    ) -> ThinkingRule | None:
        """None unless the reasoning has a bound, or a grammar is to wait for it."""
        parser = self._reasoning_parser
        output = params.structured_outputs
        budget = params.thinking_token_budget
        if budget is None and parser == "auto":
            return None
        if budget is None:
            budget = -1
        if budget < 0 and (parser == "none" or not output):
            return None
        if parser == "none":
            raise ValueError('thinking_token_budget: the engine has reasoning_parser="none"')

        codec = self.codec("thinking_token_budget")
        markers = find_markers(parser, codec, None) or THINK
        if output and names_text(output, markers.end):
            if budget < 0:
                return None
            raise ValueError(
                f"thinking_token_budget: structured_outputs names {markers.end}, and so shapes "
                "the reasoning itself; leave out one of them"
            )
        rule = ThinkingRule.build(codec, markers, budget)
        end = tuple(rule.end_ids)
        allowed = params.allowed_token_ids
        is_banned = end in phrases or any((token,) in phrases for token in end)
        is_left_out = allowed is not None and not set(end) <= set(allowed)
        if budget >= 0 and (is_banned or is_left_out or max(end) >= self._vocab_size):
            raise ValueError(
                f"thinking_token_budget: it ends the reasoning with {markers.end}, which "
                "allowed_token_ids, bad_words or the model's vocabulary leaves out"
            )
        return rule

    def _check_biases(self, params: SamplingParams) -> None:
        biases = params.logit_bias or {}
        for token in self._never_sampled:
            if biases.get(token, 0) > 0:
                raise ValueError(
                    f"logit_bias favours {token}, a vision token, which is never sampled "
                    "unless the engine has allow_vision_tokens=True"
                )

    def _check_mask_is_bounded(self, params: SamplingParams) -> None:
        samples = params.temperature > 0 and params.max_tokens != 0
        if self._geometry.lists_survivors and samples and not params.top_k:
            raise ValueError(
                "top_k: with return_sampling_mask=True it must be from 1 to "
                f"{self._vocab_size - 1}, or each token's mask could be the whole vocabulary"
            )

    def _banned_phrases(self, params: SamplingParams) -> list[tuple[int, ...]]:
        phrases: list[tuple[int, ...]] = [(token,) for token in self._never_sampled]
        for word in params.bad_words or ():
            stop_if_cancelled()
            phrases += self.codec("bad_words").spellings(word)
        # A tokenizer may have ids that the model lacks, and those need no ban.
        return [phrase for phrase in phrases if max(phrase) < self._vocab_size]

    # Prompts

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
        kinds = pictures.values() if isinstance(pictures, Mapping) else [pictures]
        if limit:
            if any(as_list("image", given) for given in kinds):
                raise ValueError("truncate_prompt_tokens: it could cut an image; leave it out")
            kept = self._geometry.max_model_len if limit == -1 else limit
            tokens = tokens[-kept:].copy()
        if self._vision:
            options = fields.get("mm_processor_kwargs")
            return _Input(self._vision.build(tokens, pictures, options, salt), text)
        if any(as_list("image", given) for given in kinds):
            raise ValueError("multi_modal_data was given, but this model takes only text")
        _refuse_image_options(fields.get("mm_processor_kwargs"))
        return _Input(Prompt(tokens, salt), text)

    def _check_fits(self, length: int) -> None:
        if length > self._geometry.max_model_len:
            raise ValueError(
                f"the prompt has {length} tokens, more than max_model_len="
                f"{self._geometry.max_model_len}; shorten it, or raise max_model_len"
            )

    def _max_tokens(self, prompt: Prompt, rules: _Rules) -> int:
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


def _refuse_image_options(options: Any) -> None:
    values = options.values() if isinstance(options, Mapping) else [options]
    if any(value is not None for value in values):
        raise ValueError("mm_processor_kwargs: this model takes only text; leave them out")


def _as_sampling_params(beam: BeamSearchParams) -> SamplingParams:
    """A search runs as `beam_width` sequences with these params."""
    return SamplingParams(
        n=beam.beam_width,
        temperature=0,
        max_tokens=beam.max_tokens,
        ignore_eos=beam.ignore_eos,
        stop=beam.stop,
        bad_words=beam.bad_words,
        include_stop_str_in_output=beam.include_stop_str_in_output,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
