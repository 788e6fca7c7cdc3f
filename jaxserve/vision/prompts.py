"""Joins a prompt's tokens with its images and videos.

Their offsets, hashes and positions are fixed here, once. Nothing later looks for placeholders among
the ids, so one that the model samples is plain text. Any thread may call this.
"""

from __future__ import annotations

import hashlib
import reprlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxserve.core.prompt import ImageSpan, Prompt
from jaxserve.text.codec import Codec
from jaxserve.vision.config import ImageConfig
from jaxserve.vision.images import read_image, read_video
from jaxserve.vision.parts import Entry, as_list, read_entry
from jaxserve.vision.processor import Expansion


@dataclass(frozen=True)
class _Picture:
    """An image or a video."""

    key: bytes  # a hash of its pixels, their shape, and how it is resized
    expansion: Expansion


class _Match(NamedTuple):
    """The tokens of a prompt that a picture's expansion replaces."""

    start: int
    stop: int
    picture: _Picture
    lead: Sequence[int] = ()  # tokens to put before the expansion


class VisionPrompts:
    def __init__(
        self,
        config: ImageConfig,
        codec: Codec | None,
        max_image_pixels: int,
        max_model_len: int,
    ) -> None:
        self.config = config
        self.codec = codec
        self.max_image_pixels = max_image_pixels
        self.max_model_len = max_model_len
        self.placeholders = {"image": config.tower.image_token_id}
        if config.tower.video_token_id is not None:
            self.placeholders["video"] = config.tower.video_token_id
        # Repeats of a picture share its resized pixels, for as long as some request holds them.
        self._rendered: weakref.WeakValueDictionary[bytes, np.ndarray]
        self._rendered = weakref.WeakValueDictionary()

    def build(self, tokens: np.ndarray, data: Any, options: Any, salt: str = "") -> Prompt:
        """The prompt for `tokens`, `multi_modal_data` and a request's `mm_processor_kwargs`."""
        pictures = self._read(data, options)
        matches: list[_Match] = []
        for kind, placeholder in self.placeholders.items():
            matches += self._locate(tokens, placeholder, kind, pictures.get(kind, []))
        if not matches:
            return Prompt(tokens, salt)

        pieces: list[np.ndarray] = []
        by_offset: dict[int, _Picture] = {}
        consumed = 0
        for match in sorted(matches, key=lambda match: match.start):
            pieces.append(tokens[consumed : match.start])
            pieces.append(np.array(match.lead, np.int32))
            by_offset[sum(map(len, pieces))] = match.picture
            pieces.append(match.picture.expansion.tokens)
            consumed = match.stop
        tokens = np.concatenate([*pieces, tokens[consumed:]]).astype(np.int32)

        spans: list[ImageSpan] = []
        for offset, picture in by_offset.items():
            spans += self._spans(offset, picture)
        positions = _positions(len(tokens), by_offset)
        return Prompt(tokens, salt, tuple(spans), positions, _identity(tokens, spans))

    def _read(self, data: Any, options: Any) -> dict[str, list[_Picture]]:
        if not isinstance(data, Mapping | None):
            raise ValueError(f"multi_modal_data must be a dict; got {reprlib.repr(data)}")
        pictures: dict[str, list[_Picture]] = {}
        room = self.max_model_len
        for kind, given in (data or {}).items():
            sources = as_list(kind, given)
            if sources and kind not in self.placeholders:
                takes = " and ".join(self.placeholders)
                raise ValueError(f"multi_modal_data has {kind!r}, but this model takes {takes}")
            limit = self.config.limits.get(kind, len(sources))
            if len(sources) > limit:
                raise ValueError(
                    f"the prompt has {len(sources)} {kind}s, and limit_mm_per_prompt allows {limit}"
                )
            for index, source in enumerate(sources):
                try:
                    entry = read_entry(kind, source, options, index, len(sources))
                    picture = self._picture(kind, entry, room)
                except ValueError as error:
                    raise ValueError(f"multi_modal_data[{kind!r}][{index}]: {error}") from None
                pictures.setdefault(kind, []).append(picture)
                room -= len(picture.expansion.tokens)
        return pictures

    def _picture(self, kind: str, entry: Entry, room: int) -> _Picture:
        config = self.config
        if kind == "image":
            processor = config.image.with_options(entry.options)
            frames = [read_image(entry.source, self.max_image_pixels)]
        else:
            processor = config.video.with_options(entry.options).with_metadata(entry.metadata)
            frames = read_video(entry.source, self.max_image_pixels)
        expansion = processor.expand(frames, self.placeholders[kind], self.codec, room)
        if expansion.span_length > config.max_image_tokens:
            raise ValueError(
                f"it takes {expansion.span_length} tokens, and the engine planned memory for "
                f"{config.max_image_tokens}; "
                "give the engine these mm_processor_kwargs when it starts"
            )
        digest = hashlib.sha256(repr((kind, frames[0].size, processor)).encode())
        for frame in frames:
            digest.update(frame.tobytes())
        return _Picture(digest.digest(), expansion)

    def _spans(self, offset: int, picture: _Picture) -> list[ImageSpan]:
        expansion = picture.expansion
        pixels = self._rendered.get(picture.key)
        if pixels is None:
            # A copy owns its memory, so the views below keep it, and its entry, alive.
            pixels = self._rendered.setdefault(picture.key, expansion.render().copy())
        spans = []
        for index, start in enumerate(expansion.span_offsets):
            key = hashlib.sha256(picture.key + index.to_bytes(4)).digest()
            spans.append(ImageSpan(offset + start, expansion.span_length, key, pixels[index]))
        return spans

    def _locate(
        self, tokens: np.ndarray, placeholder: int, kind: str, pictures: list[_Picture]
    ) -> list[_Match]:
        """The tokens that each picture replaces: one placeholder, or its expansion already made."""
        marks = np.flatnonzero(tokens == placeholder).tolist()
        one_each = len(marks) == len(pictures)
        matches = []
        used = 0
        for picture in pictures:
            if used == len(marks):
                break
            at = marks[used]
            placeholders = picture.expansion.placeholders
            match = None
            if placeholders == 1 or not one_each:
                match = self._expanded(tokens, at, picture)
            # A new turn may have a lone placeholder, after the expanded ones of earlier turns.
            is_lone = at + 1 not in marks and placeholder not in tokens[max(at - 1, 0) : at]
            if match:
                matches.append(match)
                used += placeholders
            elif one_each or is_lone:
                matches.append(self._unexpanded(tokens, at, picture))
                used += 1
        if len(matches) == len(pictures) and used == len(marks):
            return matches

        counts = [picture.expansion.placeholders for picture in pictures]
        raise ValueError(
            f"the prompt has {len(marks)} {kind} placeholder tokens (id {placeholder}), but "
            f"multi_modal_data has {len(pictures)} {kind}s, which expand to {sum(counts)} tokens; "
            f"give each {kind} one placeholder, or exactly its expansion"
            + (f" of {counts}" if len(counts) > 1 else "")
        )

    def _expanded(self, tokens: np.ndarray, at: int, picture: _Picture) -> _Match | None:
        """The picture's expansion, if the prompt has it, with its first placeholder at `at`."""
        expansion = picture.expansion
        start = at - expansion.span_offsets[0]
        stop = start + len(expansion.tokens)
        if not np.array_equal(tokens[max(start, 0) : stop], expansion.tokens):
            return None
        if expansion.lead:
            assert self.codec
            before = tokens[max(start - len(expansion.lead), 0) : start]
            if not self.codec.decode(before, False).endswith(expansion.lead):
                return None
        return _Match(start, stop, picture)

    def _unexpanded(self, tokens: np.ndarray, at: int, picture: _Picture) -> _Match:
        expansion = picture.expansion
        start = at
        stop = at + 1
        if at > 0 and tuple(tokens[at - 1 : at + 2 : 2]) == expansion.markers:
            start -= 1
            stop += 1
        if not expansion.lead:
            return _Match(start, stop, picture)
        assert self.codec
        replaced, lead = _joined(self.codec, tokens[:start], expansion.lead)
        return _Match(start - replaced, stop, picture, lead)


def _joined(codec: Codec, before: np.ndarray, text: str) -> tuple[int, list[int]]:
    """How many of the last tokens to replace, and with which, so that `text` follows them.

    The text starts with a symbol, which merges with the spaces and punctuation before it.
    """
    start = len(before)
    while start and not any(map(str.isalnum, codec.decode(before[start - 1 : start], False))):
        start -= 1
    ending = codec.decode(before[start:], False)
    if codec.encode(ending, add_special_tokens=False) != before[start:].tolist():
        return 0, codec.encode(text, add_special_tokens=False)  # Those ids did not come from text.
    return len(before) - start, codec.encode(ending + text, add_special_tokens=False)


def _positions(length: int, by_offset: Mapping[int, _Picture]) -> np.ndarray | None:
    """M-RoPE: a picture starts where the text left off, and text resumes past its highest."""
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for offset, picture in by_offset.items():
        own = picture.expansion.positions
        if own is None:
            return None
        stop = offset + own.shape[1]
        positions[:, offset:stop] = positions[0, offset] + own
        positions[:, stop:] += own.max() + 1 - own.shape[1]
    return positions


def _identity(tokens: np.ndarray, spans: Sequence[ImageSpan]) -> np.ndarray:
    """What the prefix cache hashes: the ids, with each span's key in place of its placeholders."""
    identity = tokens.astype(np.int64)
    for span in spans:
        # The sign keeps these apart from every token id.
        words = np.frombuffer(span.key, np.int64) | np.int64(-(2**63))
        identity[span.offset : span.offset + span.length] = np.resize(words, span.length)
    return identity
