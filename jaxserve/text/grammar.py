"""Structured output: which tokens may come next, as a bit mask from llguidance."""

from __future__ import annotations

import copy
import json
import re
import threading
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxserve.core.constraints import forbid
from jaxserve.sampling_params import StructuredOutputsParams
from jaxserve.text.codec import Codec
from jaxserve.text.masks import Compiled, MaskFiller, Row
from jaxserve.text.reasoning import Phase
from jaxserve.text.thinking import Thinking
from jaxserve.text.tools.schemas import json_rule

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_TAG = re.compile(r"<[!-~]*>")
# llguidance lets text that a grammar fixes be spelled only in its usual tokens. For that it
# tokenizes all of the text at every step, which past this many bytes is too slow.
_MAX_FORCED_BYTES = 16384
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class _Vocabulary(NamedTuple):
    """What all the grammars of an engine share."""

    tokenizer: LLTokenizer
    filler: MaskFiller
    size: int  # of the model's vocabulary, which the tokenizer's may exceed


class Grammar:
    """Where one sample stands in its reasoning, if that is followed, and then in its grammar."""

    def __init__(self, compiled: Compiled | None, vocabulary: _Vocabulary) -> None:
        self._compiled = compiled
        self._vocabulary = vocabulary
        self._thinking: Thinking | None = None
        self._min_tokens = 0  # that are still to come
        self._stop_ids: list[int] = []

    @cached_property
    def _matcher(self) -> LLMatcher | None:
        """Made at first use, so that a sample takes no memory for it while it waits."""
        return self._compiled.matcher.deep_copy() if self._compiled else None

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


class Grammars:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(
        self, codec: Codec, vocab_size: int, eos_ids: Iterable[int], timed: bool = True
    ) -> None:
        self._timed = timed
        self._codec = codec
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        added = [codec.token_text(token) for token in codec.added_ids]
        self._added_texts = [text for text in added if text.strip()]
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()

    def compile(self, params: StructuredOutputsParams | None) -> Grammar:
        """Without params, any text is allowed."""
        try:
            vocabulary = self._get_vocabulary()
            if params is None:
                return Grammar(None, vocabulary)
            lark = _lark(params)
            # Where the text is fixed, llguidance would allow only its own tokens for it, and its
            # tokenizer does not produce the added ones.
            if names_text(params, *self._added_texts) or _fixes_long_text(lark, vocabulary):
                lark = _NO_FORCING + lark
            matcher = _new_matcher(lark, vocabulary)
        except ValueError as error:
            field = "structured_outputs" if params else "thinking_token_budget"
            raise ValueError(f"{field}: {error}") from None
        compiled = Compiled(matcher)
        first = Grammar(compiled, vocabulary)
        first._matcher = matcher  # Every sample then starts with what this first mask has built.
        if not first.mask().any():
            reason = first.error or "no text matches it"
            raise ValueError(f"structured_outputs cannot be used: {reason}")
        return Grammar(compiled, vocabulary)

    def _get_vocabulary(self) -> _Vocabulary:
        """Built at first use, since it takes up to a second."""
        from llguidance import LLTokenizer

        if not self._eos_ids:
            raise ValueError("the checkpoint names no EOS token to end the text with")
        with self._lock:
            if self._vocabulary is None:
                tokenizer = LLTokenizer(
                    _tokenizer_json(self._codec),
                    n_vocab=max(self._vocab_size, self._codec.size),
                    eos_token=self._eos_ids,
                )
                self._vocabulary = _Vocabulary(tokenizer, MaskFiller(self._timed), self._vocab_size)
            return self._vocabulary


def _lark(params: StructuredOutputsParams) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if params.regex is not None:
        lark = f"start: /{regex_to_lark(params.regex, '')}/"
    elif params.choice is not None:
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        lark = f"start: CHOICE\nCHOICE: {options}"
    elif params.grammar is not None:
        try:
            lark = any_to_lark(params.grammar)
        except Exception as error:  # its parser raises a bare Exception
            raise ValueError(f"the grammar is neither Lark nor GBNF: {error}") from None
    else:
        schema = {"type": "object"} if params.json is None else params.json
        lark = f"start: {json_rule(json.loads(schema) if isinstance(schema, str) else schema)}"
    return lark


def _new_matcher(lark: str, vocabulary: _Vocabulary, precompute: bool = True) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=precompute)
    source = LLMatcher.grammar_from_lark(lark)
    return LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=limits)


def _fixes_long_text(lark: str, vocabulary: _Vocabulary) -> bool:
    trial = _new_matcher(_NO_FORCING + lark, vocabulary, precompute=False)
    trial.compute_bitmask()  # From here on, llguidance's smaller budget for one step applies.
    return len(trial.compute_ff_bytes()) > _MAX_FORCED_BYTES


def names_text(params: StructuredOutputsParams, *texts: str) -> bool:
    """Whether a form spells out any of these texts, with or without escapes."""
    source = str([value for value in vars(params).values() if value]).replace("\\", "")
    return any(text in source for text in texts)


def _tokenizer_json(codec: Codec) -> str:
    """The tokenizer, with its ordinary added tokens as plain entries of the vocabulary.

    llguidance takes any added token in angle brackets for a special one, which matches no text.
    """
    tokenizer = json.loads(codec.pipeline.to_str())
    vocab = tokenizer["model"]["vocab"]
    added = tokenizer["added_tokens"]
    if isinstance(vocab, dict):
        vocab.update({token["content"]: token["id"] for token in added})
        # Printable ASCII is spelled alike in every kind of vocabulary.
        tokenizer["added_tokens"] = [
            token for token in added if token["special"] or not _TAG.fullmatch(token["content"])
        ]
    return json.dumps(tokenizer)
