"""Structured output: which tokens may come next, as a bit mask from llguidance."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxserve.sampling_params import StructuredOutputsParams
from jaxserve.text.codec import Codec

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Given free white space, a model can write it until max_tokens.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class _Vocabulary(NamedTuple):
    """What all the grammars of an engine share."""

    tokenizer: LLTokenizer
    threads: LLExecutor
    size: int  # of the model's vocabulary, which the tokenizer's may exceed


class Grammar:
    """Where one sample stands in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: _Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._vocabulary)

    @classmethod
    def fill_masks(cls, grammars: Sequence[Grammar], masks: np.ndarray) -> None:
        """Fills uint32 [grammars, ceil(vocab / 32)], on several threads and without the GIL.

        Token i is allowed if bit i % 32 of word i // 32 is set. Once a text is complete only EOS
        is allowed. If a grammar has failed, nothing is.
        """
        from llguidance.numpy import fill_next_token_bitmask_par

        tokenizer, threads, size = grammars[0]._vocabulary
        matchers = [(grammar._matcher, row) for row, grammar in enumerate(grammars)]
        words = -(-tokenizer.vocab_size // 32)
        filled = masks if words == masks.shape[1] else np.empty((len(masks), words), np.uint32)
        fill_next_token_bitmask_par(threads, matchers, filled.view(np.int32))
        if filled is not masks:
            masks[:] = filled[:, : masks.shape[1]]
        masks[:, -1] &= 0xFFFFFFFF >> (-size % 32)
        masks[[row for matcher, row in matchers if matcher.is_error()]] = 0

    def mask(self) -> np.ndarray:
        masks = np.empty((1, -(-self._vocabulary.size // 32)), np.uint32)
        self.fill_masks([self], masks)
        return masks[0]

    def accept(self, token: int) -> None:
        """Move past a token. One that the mask did not allow fails the grammar."""
        if not self._matcher.is_stopped():
            self._matcher.consume_token(int(token))


class Grammars:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, codec: Codec, vocab_size: int, eos_ids: Iterable[int]) -> None:
        self._codec = codec
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        try:
            limits = LLParserLimits(verbose_errors=False)
            vocabulary = self._get_vocabulary()
            matcher = LLMatcher(vocabulary.tokenizer, _source(params), log_level=0, limits=limits)
        except ValueError as error:
            raise ValueError(f"structured_outputs: {error}") from None
        grammar = Grammar(matcher, vocabulary)
        if not grammar.mask().any():
            reason = matcher.get_error()[:500] or "no text matches it"
            raise ValueError(f"structured_outputs cannot be used: {reason}")
        return grammar

    def _get_vocabulary(self) -> _Vocabulary:
        """Built at first use, since it takes up to a second."""
        from llguidance import LLExecutor, LLTokenizer

        if not self._eos_ids:
            raise ValueError("the checkpoint names no EOS token to end the text with")
        with self._lock:
            if self._vocabulary is None:
                tokenizer = LLTokenizer(
                    self._codec.pipeline.to_str(),
                    n_vocab=max(self._vocab_size, self._codec.size),
                    eos_token=self._eos_ids,
                )
                self._vocabulary = _Vocabulary(tokenizer, LLExecutor(), self._vocab_size)
            return self._vocabulary


def _source(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher

    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.choice is not None:
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    schema = {"type": "object"} if params.json is None else params.json
    return LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_STYLE)
