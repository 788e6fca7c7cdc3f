"""Turns a request's schema, regex, choices or grammar into a `Grammar`, with llguidance."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from jaxserve.sampling_params import StructuredOutputsParams
from jaxserve.text.codec import Codec
from jaxserve.text.grammar import Grammar, MaskVocabulary
from jaxserve.text.masks import Compiled, MaskFiller
from jaxserve.text.tools.schemas import json_rule

if TYPE_CHECKING:
    from llguidance import LLMatcher

_TAG = re.compile(r"<[!-~]*>")
# llguidance lets text that a grammar fixes be spelled only in its usual tokens. For that it
# tokenizes all of the text at every step, which past this many bytes is too slow.
_MAX_FORCED_BYTES = 16384
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class GrammarCompiler:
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
        self._vocabulary: MaskVocabulary | None = None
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
        first = Grammar.first(compiled, vocabulary)
        if not first.mask().any():
            reason = first.error or "no text matches it"
            raise ValueError(f"structured_outputs cannot be used: {reason}")
        return Grammar(compiled, vocabulary)

    def _get_vocabulary(self) -> MaskVocabulary:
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
                self._vocabulary = MaskVocabulary(
                    tokenizer, MaskFiller(self._timed), self._vocab_size
                )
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


def _new_matcher(lark: str, vocabulary: MaskVocabulary, precompute: bool = True) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=precompute)
    source = LLMatcher.grammar_from_lark(lark)
    return LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=limits)


def _fixes_long_text(lark: str, vocabulary: MaskVocabulary) -> bool:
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
