"""Structured output: which tokens may come next, as a bit mask from llguidance."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxserve.core.constraints import forbid
from jaxserve.text.masks import Compiled, MaskFiller, Row
from jaxserve.text.reasoning import Phase
from jaxserve.text.thinking import Thinking

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class MaskVocabulary(NamedTuple):
    """What all the grammars of an engine share."""

    tokenizer: LLTokenizer
    filler: MaskFiller
    size: int  # of the model's vocabulary, which the tokenizer's may exceed


class Grammar:
    """Where one sample stands in its reasoning, if that is followed, and then in its grammar."""

    def __init__(self, compiled: Compiled | None, vocabulary: MaskVocabulary) -> None:
        self._compiled = compiled
        self._vocabulary = vocabulary
        self._thinking: Thinking | None = None
        self._min_tokens = 0  # that are still to come
        self._stop_ids: list[int] = []

    @cached_property
    def _matcher(self) -> LLMatcher | None:
        """Made at first use, so that a sample takes no memory for it while it waits."""
        return self._compiled.matcher.deep_copy() if self._compiled else None

    @classmethod
    def first(cls, compiled: Compiled, vocabulary: MaskVocabulary) -> Grammar:
        """Uses the shared matcher itself, so samples copy the lexer states that it builds."""
        grammar = cls(compiled, vocabulary)
        grammar._matcher = compiled.matcher
        return grammar

    def copy(self, thinking: Thinking | None = None) -> Grammar:
        """One for a new sample, which may reason first."""
        grammar = copy.copy(self)
        if vars(self).get("_matcher"):
            grammar._matcher = vars(self)["_matcher"].deep_copy()
        if thinking and thinking.phase is not Phase.AFTER:
            grammar._thinking = thinking
        return grammar

    def prolong(self, min_tokens: int, stop_ids: Collection[int]) -> None:
        """Bans the stop tokens for `min_tokens` tokens, except where nothing else may come."""
        self._min_tokens = min_tokens
        self._stop_ids = list(stop_ids)

    @property
    def error(self) -> str:
        """Why llguidance gave up, if it has."""
        if self._compiled and self._compiled.is_too_slow:
            return "its masks take too long to compute; simplify it"
        matcher = vars(self).get("_matcher")
        return matcher.get_error().removesuffix("\n<non-verbose/>")[:500] if matcher else ""

    @classmethod
    def fill_masks(cls, grammars: Sequence[Grammar], masks: np.ndarray) -> None:
        """Fills uint32 [grammars, ceil(vocab / 32)].

        Token i is allowed if bit i % 32 of word i // 32 is set. Once a text is complete only EOS
        is allowed. If a grammar has failed, nothing is.
        """
        tokenizer, filler, size = grammars[0]._vocabulary
        matchers = []
        adjusted = []
        for row, grammar in enumerate(grammars):
            thinking = grammar._thinking
            matcher = grammar._matcher
            if matcher and grammar._compiled and not (thinking and thinking.phase is Phase.INSIDE):
                matchers.append(Row(matcher, row, grammar._compiled))
            if thinking or grammar._min_tokens > 0 or not matcher:
                adjusted.append(row)

        if matchers:
            words = -(-tokenizer.vocab_size // 32)
            filled = masks if words == masks.shape[1] else np.empty((len(masks), words), np.uint32)
            filler.fill(matchers, filled.view(np.int32))
            if filled is not masks:
                masks[:] = filled[:, : masks.shape[1]]
        for row in adjusted:
            grammars[row]._adjust(masks[row])
        masks[:, -1] &= 0xFFFFFFFF >> (-size % 32)
        failed = [each for each in matchers if each.compiled.is_too_slow or each.matcher.is_error()]
        masks[[each.row for each in failed]] = 0

    def _adjust(self, mask: np.ndarray) -> None:
        """Lays the reasoning and min_tokens over llguidance's mask, or over none."""
        thinking = self._thinking
        if thinking and thinking.forced:
            mask[:] = 0
            _allow(mask, thinking.forced[:1])
        elif self._matcher is None:
            mask[:] = 0xFFFFFFFF
        elif thinking and thinking.phase is Phase.INSIDE:
            mask[:] = 0xFFFFFFFF
            forbid(mask, self._vocabulary.tokenizer.eos_tokens)  # the answer is still to come
        elif thinking:
            _allow(mask, thinking.extra_tokens)
        if self._min_tokens > 0:
            longer = mask.copy()
            forbid(longer, self._stop_ids)
            if longer.any():
                mask[:] = longer

    def mask(self) -> np.ndarray:
        masks = np.empty((1, -(-self._vocabulary.size // 32)), np.uint32)
        self.fill_masks([self], masks)
        return masks[0]

    def accept(self, token: int) -> None:
        """Move past a token. One that the mask did not allow fails the grammar."""
        self._min_tokens -= 1
        if self._thinking:
            self._accept_while_thinking(self._thinking, int(token))
        elif self._matcher and not self._matcher.is_stopped():
            self._matcher.consume_token(int(token))

    def _accept_while_thinking(self, thinking: Thinking, token: int) -> None:
        phase = thinking.phase
        was_forced = bool(thinking.forced)
        answer = thinking.accept(token)
        if thinking.phase is Phase.AFTER:
            self._thinking = None
        matcher = self._matcher
        if matcher is None:
            return
        if thinking.phase is Phase.BEFORE:
            # These tokens may start the marker or the answer, so the grammar follows while it can.
            if not was_forced and not matcher.try_consume_tokens([token]):
                thinking.force_start()
        elif phase is Phase.BEFORE and thinking.phase is Phase.INSIDE:
            matcher.reset()
        elif answer is None:
            matcher.consume_token(token)
        elif answer:
            matcher.consume_tokens(self._vocabulary.tokenizer.tokenize_bytes(answer))


def _allow(mask: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 32] |= np.uint32(1 << token % 32)
