"""Checks a caller's params against the model, and builds their bans, stop tokens and grammar."""

from __future__ import annotations

from dataclasses import dataclass

from jaxserve.config import EngineConfig
from jaxserve.core.constraints import Constraints
from jaxserve.engine.offload import stop_if_cancelled
from jaxserve.runtime.geometry import Geometry
from jaxserve.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from jaxserve.text.codec import Codec
from jaxserve.text.grammar import Grammar
from jaxserve.text.grammar_compiler import GrammarCompiler, names_text
from jaxserve.text.reasoning import THINK, find_markers
from jaxserve.text.thinking import ThinkingRule
from jaxserve.validation import check_beam, check_sampling

Params = SamplingParams | BeamSearchParams


@dataclass(frozen=True)
class Rules:
    """A checked snapshot of one params object, shared by all the prompts that came with it."""

    params: SamplingParams
    beam: BeamSearchParams | None
    constraints: Constraints
    grammar: Grammar | None
    thinking: ThinkingRule | None


class RuleBuilder:
    def __init__(self, geometry: Geometry, codec: Codec | None, config: EngineConfig) -> None:
        self._geometry = geometry
        self._codec = codec
        self._vocab_size = geometry.model.vocab_size
        self._reasoning_parser = config.reasoning_parser

        eos_ids = set(geometry.model.eos_token_ids)
        if codec and codec.eos_token_id is not None:
            eos_ids.add(codec.eos_token_id)
        self._eos_ids = {token for token in eos_ids if token < self._vocab_size}

        self._grammars = None
        if codec:
            timed = not config.spans_processes  # The ranks of a group may not decide by a clock.
            self._grammars = GrammarCompiler(codec, self._vocab_size, self._eos_ids, timed)

        self._never_sampled: tuple[int, ...] = ()
        if geometry.images and not config.allow_vision_tokens:
            self._never_sampled = geometry.images.tower.reserved_token_ids

    def build(self, given: Params, output_kind: RequestOutputKind | None) -> Rules:
        """An `output_kind` replaces that of the params."""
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
            require_codec(self._codec, "stop")
        stop_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self._eos_ids
        thinking = self._thinking_rule(params, phrases)
        grammar = None
        if params.structured_outputs or thinking:
            require_codec(self._codec, "structured_outputs")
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
        return Rules(params, beam, constraints, grammar, thinking)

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

        codec = require_codec(self._codec, "thinking_token_budget")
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
            phrases += require_codec(self._codec, "bad_words").spellings(word)
        # A tokenizer may have ids that the model lacks, and those need no ban.
        return [phrase for phrase in phrases if max(phrase) < self._vocab_size]


def require_codec(codec: Codec | None, purpose: str) -> Codec:
    if codec is None:
        raise ValueError(f"{purpose} needs a tokenizer, but skip_tokenizer_init is set")
    return codec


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
