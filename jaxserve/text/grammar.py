"""Structured output: which tokens may come next, as a bit mask from llguidance."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxserve.sampling_params import StructuredOutputsParams
from jaxserve.text.codec import Codec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Given free white space, a model can write it until max_tokens.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class Grammar:
    """Where one sample stands in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._vocab_size)

    def mask(self) -> np.ndarray:
        """uint32 [ceil(vocab / 32)]: token i is allowed if bit i % 32 of word i // 32 is set.

        Once the text is complete only EOS is allowed. If the grammar has failed, nothing is.
        """
        words, spare = -(-self._vocab_size // 32), -self._vocab_size % 32
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[:words].copy()
        mask[-1] &= 0xFFFFFFFF >> spare
        return np.zeros_like(mask) if self._matcher.is_error() else mask

    def accept(self, token: int) -> None:
        """Move past a token. One that the mask did not allow fails the grammar."""
        if not self._matcher.is_stopped():
            self._matcher.consume_token(int(token))


class Grammars:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, codec: Codec, vocab_size: int, eos_ids: Iterable[int]) -> None:
        self._codec, self._vocab_size, self._eos_ids = codec, vocab_size, sorted(eos_ids)
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._token_trie(), _source(params), log_level=0, limits=limits)
        except ValueError as error:
            raise ValueError(f"structured_outputs: {error}") from None
        grammar = Grammar(matcher, self._vocab_size)
        if not grammar.mask().any():
            reason = matcher.get_error()[:500] or "no text matches it"
            raise ValueError(f"structured_outputs cannot be used: {reason}")
        return grammar

    def _token_trie(self) -> LLTokenizer:
        """Built at first use, since it takes up to a second."""
        from llguidance import LLTokenizer

        if not self._eos_ids:
            raise ValueError("the checkpoint names no EOS token to end the text with")
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(
                    self._codec.pipeline.to_str(),
                    n_vocab=max(self._vocab_size, self._codec.size),
                    eos_token=self._eos_ids,
                )
            return self._tokenizer


def _source(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher

    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.choice is not None:
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    schema = {"type": "object"} if params.json is None else params.json
    return LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_STYLE)
