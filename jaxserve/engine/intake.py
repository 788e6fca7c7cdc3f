"""Turns what a caller sent into requests. It touches no engine state, so any thread may call it."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.core.beams import BeamSearch
from jaxserve.core.constraints import Constraints
from jaxserve.core.prompt import Prompt, PromptScores
from jaxserve.core.request import Request
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.sampler import fits_burst
from jaxserve.sampling_params import BeamSearchParams, SamplingParams
from jaxserve.text.codec import Codec
from jaxserve.text.grammar import Grammar, Grammars
from jaxserve.text.stream import TextStream
from jaxserve.validation import check_beam, check_sampling, check_text, check_token_ids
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


class Intake:
    def __init__(self, geometry: Geometry, codec: Codec | None, config: EngineConfig) -> None:
        self._geometry, self._codec, self._vocab = geometry, codec, geometry.model.vocab_size
        self._seeds = random.Random(None if config.seed is None else str(config.seed))
        self._ids = itertools.count()
        eos = {*geometry.model.eos_token_ids, codec.eos_token_id if codec else None}
        self._eos = {token for token in eos if token is not None and token < self._vocab}
        self._grammars = Grammars(codec, self._vocab, self._eos) if codec else None
        self._vision = None
        self._never_sampled: tuple[int, ...] = ()
        if images := geometry.images:
            self._vision = VisionPrompts(
                images, codec, config.max_image_pixels, geometry.max_model_len
            )
            if not config.allow_vision_tokens:
                self._never_sampled = images.tower.reserved_token_ids

    def requests(self, prompts: Sequence[Any], params: Sequence[Params]) -> list[Request]:
        """One request for each prompt, or a `ValueError` and none at all."""
        if len(params) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(params)} sets of params")
        rules = {key: self._rules(p) for key, p in {id(p): p for p in params}.items()}
        # Equal prompts become one object, whose sequences then share pages as samples do.
        known: dict[tuple[bytes, int | None], Prompt] = {}
        checked = []
        for index, (read, own) in enumerate(zip(self._readers(prompts), params, strict=True)):
            rule = rules[id(own)]
            try:
                prompt, text = read()
                max_tokens = self._max_tokens(prompt, rule)
            except ValueError as error:
                where = f"prompt {index}: " if len(prompts) > 1 else ""
                raise ValueError(f"{where}{error}") from None
            if (top := rule.params.prompt_logprobs) is not None:
                prompt.scores = PromptScores(top, self._geometry.page_size)
            if rule.beam is None:
                prompt = known.setdefault((prompt.fingerprint(), top), prompt)
            checked.append((prompt, text, rule, max_tokens))
        return [self._request(*parts) for parts in checked]

    def _readers(self, prompts: Sequence[Any]) -> list[Callable[[], tuple[Prompt, str | None]]]:
        """Prompts with images are read side by side: Pillow and hashlib release the GIL."""
        with ThreadPoolExecutor(8, "jaxserve-images") as pool:
            return [
                pool.submit(self._prompt, given).result
                if isinstance(given, Mapping) and "multi_modal_data" in given
                else partial(self._prompt, given)
                for given in prompts
            ]

    def _request(self, prompt: Prompt, text: str | None, rules: _Rules, max_tokens: int) -> Request:
        params = rules.params
        request = Request(str(next(self._ids)), prompt, text, params, rules.constraints, max_tokens)
        request.beams = BeamSearch(rules.beam) if rules.beam else None
        request.plain = fits_burst(request)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        for _ in range(params.n):
            # Without stop strings, nobody needs text before the output is read.
            stream = text_stream(self._codec, request) if self._codec and params.stop else None
            request.add_sequence(seed, stream, rules.grammar.copy() if rules.grammar else None)
        return request

    def _rules(self, given: Params) -> _Rules:
        beam = None
        if isinstance(given, BeamSearchParams):
            beam = check_beam(given)
            shared = ("max_tokens", "ignore_eos", "stop", "bad_words", "include_stop_str_in_output")
            options = {name: getattr(beam, name) for name in shared}
            given = SamplingParams(n=beam.beam_width, temperature=0, **options)
        params = check_sampling(given, self._vocab, self._geometry.max_logprobs)
        phrases: list[tuple[int, ...]] = [(token,) for token in self._never_sampled]
        grammar = None
        if favoured := [t for t in self._never_sampled if (params.logit_bias or {}).get(t, 0) > 0]:
            raise ValueError(
                f"logit_bias favours {favoured[0]}, a vision token, which is never sampled "
                "unless the engine has allow_vision_tokens=True"
            )
        for word in params.bad_words or ():
            phrases += self.codec("bad_words").spellings(word)
        if params.stop:
            self.codec("stop")
        if params.structured_outputs:
            self.codec("structured_outputs")
            assert self._grammars
            grammar = self._grammars.compile(params.structured_outputs)
        constraints = Constraints(
            self._vocab,
            stop_ids={*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos)},
            min_tokens=params.min_tokens,
            phrases=self._sayable(phrases),
            bias=params.logit_bias,
            allowed=params.allowed_token_ids,
        )
        return _Rules(params, beam, constraints, grammar)

    def _sayable(self, phrases: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return [phrase for phrase in phrases if max(phrase) < self._vocab]

    def _prompt(self, given: Any) -> tuple[Prompt, str | None]:
        fields = {"prompt": given} if isinstance(given, str) else given
        if not isinstance(fields, Mapping):
            raise ValueError(
                "a prompt must be a string, or a dict with prompt or prompt_token_ids, "
                f"not {type(given).__name__}"
            )
        if unknown := [key for key in fields if key not in _PROMPT_KEYS]:
            raise ValueError(f"a prompt has no {unknown[0]!r}; it takes {', '.join(_PROMPT_KEYS)}")
        text, ids, salt = (fields.get(key) for key in ("prompt", "prompt_token_ids", "cache_salt"))
        if text is not None:
            text = check_text("prompt", text)
        if ids is None:
            if text is None:
                raise ValueError("a prompt needs prompt or prompt_token_ids")
            ids = self.codec("a text prompt").encode(text)
        tokens = check_token_ids("prompt_token_ids", ids, self._vocab)
        if not len(tokens):
            raise ValueError("the prompt is empty; it needs at least one token")
        salt = "" if salt is None else check_text("cache_salt", salt)
        pictures, options = fields.get("multi_modal_data"), fields.get("mm_processor_kwargs")
        if self._vision:
            return self._vision.build(tokens, pictures, options, salt), text
        if pictures:
            raise ValueError("multi_modal_data was given, but this model takes only text")
        return Prompt(tokens, salt), text

    def _max_tokens(self, prompt: Prompt, rules: _Rules) -> int:
        """How many tokens the request may draw. It is refused if it could never finish."""
        geometry, params = self._geometry, rules.params
        if prompt.length > geometry.max_model_len:
            raise ValueError(
                f"the prompt has {prompt.length} tokens, more than max_model_len="
                f"{geometry.max_model_len}; shorten it, or raise max_model_len"
            )
        # A token that is drawn last needs no slot, so even the longest prompt may have one.
        room = max(1, geometry.max_model_len - prompt.length)
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        if params.min_tokens > room:
            raise ValueError(
                f"min_tokens={params.min_tokens} does not fit: after this prompt, "
                f"max_model_len={geometry.max_model_len} leaves room for {room}"
            )
        if rules.beam:
            width, size = rules.beam.beam_width, geometry.page_size
            if width > geometry.max_sequences:
                raise ValueError(
                    f"beam_width={width} exceeds max_num_seqs={geometry.max_sequences}"
                )
            shared = (prompt.length - 1) // size
            pages = shared + width * (-(-(prompt.length + max_tokens - 1) // size) - shared)
            if pages > geometry.pages:
                raise ValueError(
                    f"beam_width={width} with max_tokens={max_tokens} may need {pages} KV pages, "
                    f"and there are {geometry.pages}; lower either"
                )
        return max_tokens

    def codec(self, purpose: str) -> Codec:
        if self._codec is None:
            raise ValueError(f"{purpose} needs a tokenizer, but skip_tokenizer_init is set")
        return self._codec


def text_stream(codec: Codec, request: Request) -> TextStream:
    params = request.params
    return TextStream(
        codec,
        request.prompt.tokens,
        stop=params.stop or (),
        skip_special_tokens=params.skip_special_tokens,
        include_stop=params.include_stop_str_in_output,
    )
