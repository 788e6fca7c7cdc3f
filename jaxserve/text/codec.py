"""Text to token ids and back. Any thread may call any method."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tokenizers import Tokenizer

from jaxserve.text import chat
from jaxserve.text.template import Template, read_template
from jaxserve.text.vocabulary import Vocabulary, load_transformers_tokenizer, load_vocabulary
from jaxserve.validation import check_characters, check_text

T = TypeVar("T")

MAX_IDS = 2**20  # of a text that is only tokenized or decoded, unless max_model_len is more
_PIECE = 2**16  # characters
_TOKENS_PER_CUT = 16  # more than cutting a text in two adds to its tokens

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class _PerToken(dict[int, T]):
    """A table over the vocabulary, filled as it is read."""

    def __init__(self, compute: Callable[[int], T]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> T:
        value = self[token] = self._compute(int(token))
        return value


class Codec:
    """A checkpoint's tokenizer. Ids that it lacks, as in a padded output layer, have no text."""

    def __init__(
        self,
        pipeline: Tokenizer,
        vocabulary: Vocabulary,
        source: str,
        revision: str | None,
        snapshot: Path | None = None,
    ) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        pipeline.encode_special_tokens = vocabulary.split_special_tokens
        self.pipeline = pipeline
        self.max_model_len = 2**24  # An engine sets its own, from which the bounds on text follow.
        self._vocabulary = vocabulary
        self._source = source
        self._revision = revision
        self._snapshot = snapshot

        added = pipeline.get_added_tokens_decoder()
        self.size = max(pipeline.get_vocab_size(False), max(added, default=0) + 1)
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        eos = vocabulary.special_tokens.get("eos_token")
        self.eos_token_id: int | None = pipeline.token_to_id(eos) if eos else None

        decoder = json.loads(pipeline.decoder.__getstate__()) if pipeline.decoder else {}
        stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
        self._byte_level = "ByteLevel" in stages
        self._byte_fallback = "ByteFallback" in stages
        self._whole_words = not decoder
        self._bytes = _PerToken(self._spell)
        self._plain_bytes = _PerToken(lambda t: b"" if t in self.special_ids else self._bytes[t])
        self._texts = _PerToken(lambda token: self._bytes[token].decode(errors="replace"))
        self._templates = lru_cache(16)(partial(Template, special_tokens=vocabulary.special_tokens))

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        in_subprocess: bool = False,
    ) -> Codec:
        source = os.path.expanduser(name_or_folder)
        return cls(*load_vocabulary(source, revision, in_subprocess), source, revision)

    @classmethod
    def from_snapshot(cls, hub_name: str, folder: Path, in_subprocess: bool = False) -> Codec:
        """By name, since transformers picks the class of some tokenizers by their hub name."""
        commit = folder.name
        pipeline, vocabulary = load_vocabulary(hub_name, commit, in_subprocess, str(folder))
        return cls(pipeline, vocabulary, hub_name, commit, folder)

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, for callers. Changing it does not change the engine."""
        return load_transformers_tokenizer(self._source, self._revision, self._snapshot)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text = check_text("prompt", text)
        if len(text) < 1000:
            return self.pipeline.encode(text, add_special_tokens=add_special_tokens).ids
        # Only the batch call gives up the GIL, which the engine's thread needs.
        return self.pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    @property
    def max_characters(self) -> int:
        return max(2**20, 64 * self.max_model_len)

    @property
    def max_ids(self) -> int:
        return max(MAX_IDS, self.max_model_len)

    def encode_prompt(
        self, field: str, text: str, add_special_tokens: bool = True, must_fit: bool = True
    ) -> list[int]:
        """`encode` for a text from a request."""
        if isinstance(text, str):
            self.check_length(field, text, must_fit)
        return self.encode(text, add_special_tokens)

    def check_length(self, field: str, text: str, must_fit: bool = True) -> None:
        """Tokenizing takes over 100 times a text's memory, so a long one is first counted in parts.

        It is refused if it is sure to pass `max_model_len` or, without `must_fit`, `max_ids`.
        """
        check_characters(field, len(text), self.max_characters)
        limit = self.max_model_len if must_fit else self.max_ids
        if len(check_text(field, text).encode()) <= max(_PIECE, 4 * limit):
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.encode(text[start : start + _PIECE], False)) - _TOKENS_PER_CUT
            if count > limit:
                bound = f"max_model_len={limit}" if must_fit else limit
                raise ValueError(f"{field}: the text has more tokens than {bound}; shorten it")

    def encode_context(self, text: str) -> list[int]:
        """A text that will go on. It gets the tokenizer's opening tokens, but no closing EOS."""
        return [*self._opening_ids, *self.encode(text, add_special_tokens=False)]

    @cached_property
    def _opening_ids(self) -> list[int]:
        encoding = self.pipeline.encode("a")
        is_added = [*encoding.special_tokens_mask, 0]
        return encoding.ids[: is_added.index(0)]

    def encode_mid_text(self, text: str) -> list[int]:
        """Tokens that spell a text after other tokens. SentencePiece would add a space to it."""
        alone = self.encode(text, add_special_tokens=False)
        for lead in ("\n", "\0"):  # characters that seldom merge with the next
            before = self.encode(lead, add_special_tokens=False)
            both = self.encode(lead + text, add_special_tokens=False)
            if self.decode(before + alone, False) == self.decode(both, False):
                break
            if both[: len(before)] == before:
                return both[len(before) :]
        return alone

    def encode_continuation(self, context: str, continuation: str) -> list[int]:
        """Tokens that, after the context's own, spell the whole text.

        They are those of the whole text, unless one of those spans the join.
        """
        before = self.encode(context, add_special_tokens=False)
        whole = self.encode(context + continuation, add_special_tokens=False)
        if whole[: len(before)] == before:
            after = whole[len(before) :]
        else:
            after = self.encode_mid_text(continuation)
            if self.decode(before + after, False) != self.decode(whole, False):
                after = []
        if continuation and not after:
            raise ValueError(
                f"the tokenizer cannot split the text between {context[-20:]!r} and "
                f"{continuation[:20]!r}; move the join, or give token ids"
            )
        return after

    def decode(self, ids: Sequence[int] | np.ndarray, skip_special_tokens: bool = True) -> str:
        tokens = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if len(tokens) < 10_000:
            return self.pipeline.decode(tokens, skip_special_tokens=skip_special_tokens)
        return self.pipeline.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]

    def token_text(self, token: int) -> str:
        """A token as it reads in mid-text. Part of a character reads as U+FFFD."""
        return self._texts[token]

    def token_bytes(self, skip_special_tokens: bool = False) -> Mapping[int, bytes]:
        """From id to the UTF-8 bytes that the token adds in mid-text."""
        return self._plain_bytes if skip_special_tokens else self._bytes

    def opening_bytes(self, token: int) -> bytes:
        """The bytes of a token that opens a text, where SentencePiece drops its leading space."""
        data = self._bytes[token]
        if self._byte_level or not data.startswith(b" "):
            return data
        return self.decode([token], skip_special_tokens=False).encode()

    def _spell(self, token: int) -> bytes:
        name = self.pipeline.id_to_token(token)
        if name is None:
            return b""
        if self._byte_level:
            try:
                return bytes(map(_BYTE_OF_CHAR.__getitem__, name))
            except KeyError:  # an added token, stored as plain text
                return name.encode()
        if self._whole_words:
            return f" {name}".encode()
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(match[1])
        once, twice = (self.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        return twice[len(once) :].encode()

    def spellings(self, word: str) -> list[tuple[int, ...]]:
        """The usual encodings of a bad word: with a leading space and without one."""
        bare = word.lstrip(" ")
        forms = [bare, f" {bare}"] if bare else [word]
        found = [tuple(self.encode(form, add_special_tokens=False)) for form in forms]
        if bare:
            found.append(tuple(self.encode_mid_text(bare)))
        found = [ids for ids in dict.fromkeys(found) if ids]
        if not found:
            raise ValueError(f"bad_words: {word!r} has no tokens in this tokenizer; remove it")
        # A spelling that ends with a shorter one is already banned by it.
        return [ids for ids in found if not any(ids[1:][-len(o) :] == o for o in found)]

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt for a conversation. It has its special tokens: encode it without more."""
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise ValueError(f"chat_template_kwargs must be a dict; got {chat_template_kwargs!r}")
        template = self.template(chat_template, bool(tools))
        variables = chat_template_kwargs or {}
        return chat.render(
            template, messages, tools, variables, add_generation_prompt, continue_final_message
        )

    def template(self, given: Any = None, has_tools: bool = False) -> Template:
        """The tokenizer's own, or one given by its name there, its source or its file."""
        named = self._vocabulary.chat_templates
        if given is None:
            given = "tool_use" if has_tools and "tool_use" in named else "default"
            if given not in named:
                raise ValueError(
                    "chat_template: this tokenizer has none; pass one, or send a prompt"
                )
        is_name = isinstance(given, str) and given in named
        source = named[given] if is_name else read_template(given)
        return self._templates(source, self.max_characters)
