"""Joins a prompt's tokens with its images and videos.

Where each lies, what it shows and its positions are settled here, once. Nothing later looks for
placeholders among the ids, so one that the model samples is plain text. Any thread may call.
"""

from __future__ import annotations

import functools
import hashlib
import reprlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from jaxserve.core.prompt import ImageSpan, Prompt
from jaxserve.text.codec import Codec
from jaxserve.vision.config import ImageConfig
from jaxserve.vision.images import data_url_bytes, read_image
from jaxserve.vision.smolvlm import Tiling, qwen_tiling, smolvlm_tiling


@dataclass(frozen=True)
class _Picture:
    """An image or a video."""

    key: bytes  # a hash of its pixels, their shape, and how it is resized
    tiling: Tiling


class VisionPrompts:
    def __init__(
        self,
        config: ImageConfig,
        codec: Codec | None,
        max_image_pixels: int,
        max_model_len: int,
    ) -> None:
        self.config, self.codec = config, codec
        self.max_image_pixels, self.max_model_len = max_image_pixels, max_model_len
        self.placeholders = {"image": config.tower.image_token_id}
        if config.tower.video_token_id is not None:
            self.placeholders["video"] = config.tower.video_token_id
        # Repeats of a picture share its tiles, for as long as some request holds them.
        self._rendered: weakref.WeakValueDictionary[bytes, np.ndarray]
        self._rendered = weakref.WeakValueDictionary()

    def build(self, tokens: np.ndarray, data: Any, options: Any, salt: str = "") -> Prompt:
        """The prompt for `tokens`, `multi_modal_data` and a request's `mm_processor_kwargs`."""
        pictures = self._read(data, options)
        found = [
            place
            for kind, placeholder in self.placeholders.items()
            for place in _locate(tokens, placeholder, kind, pictures.get(kind, []))
        ]
        if not found:
            return Prompt(tokens, salt)

        pieces: list[np.ndarray] = []
        placed, taken = [], 0
        for start, stop, picture in sorted(found, key=lambda place: place[0]):
            pieces.append(tokens[taken:start])
            placed.append((sum(map(len, pieces)), picture))
            pieces.append(picture.tiling.tokens)
            taken = stop
        tokens = np.concatenate([*pieces, tokens[taken:]]).astype(np.int32)

        spans = tuple(span for offset, picture in placed for span in self._spans(offset, picture))
        identity = tokens.astype(np.int64)
        for span in spans:
            # The sign keeps these apart from every token id.
            words = np.frombuffer(span.key, np.int64) | np.int64(-(2**63))
            identity[span.offset : span.offset + span.length] = np.resize(words, span.length)
        return Prompt(tokens, salt, spans, _positions(len(tokens), placed), identity)

    def _read(self, data: Any, options: Any) -> dict[str, list[_Picture]]:
        if not isinstance(data, Mapping | None):
            raise ValueError(f"multi_modal_data must be a dict; got {reprlib.repr(data)}")
        pictures: dict[str, list[_Picture]] = {}
        room = self.max_model_len
        for kind, given in (data or {}).items():
            sources = _listed(kind, given)
            if sources and kind not in self.placeholders:
                takes = " and ".join(self.placeholders)
                raise ValueError(f"multi_modal_data has {kind!r}, but this model takes {takes}")
            if len(sources) > (limit := self.config.limits.get(kind, len(sources))):
                raise ValueError(
                    f"the prompt has {len(sources)} {kind}s, and limit_mm_per_prompt allows {limit}"
                )
            for index, source in enumerate(sources):
                try:
                    picture = self._picture(kind, source, options, room)
                except ValueError as error:
                    raise ValueError(f"multi_modal_data[{kind!r}][{index}]: {error}") from None
                pictures.setdefault(kind, []).append(picture)
                room -= len(picture.tiling.tokens)
        return pictures

    def _picture(self, kind: str, source: Any, options: Any, room: int) -> _Picture:
        config = self.config
        sizing = (config.image if kind == "image" else config.video).changed(options, config.tower)
        frames = (
            [read_image(source, self.max_image_pixels)] if kind == "image" else self._film(source)
        )
        if not config.tower.tile_size:
            tiling = qwen_tiling(frames, self.placeholders[kind], config, sizing, room)
        elif self.codec is None:
            raise ValueError("this model labels an image with text; unset skip_tokenizer_init")
        else:
            encode = functools.partial(self.codec.encode, add_special_tokens=False)
            tiling = smolvlm_tiling(frames[0], encode, config, sizing)
            if len(tiling.tokens) > room:
                raise ValueError(
                    f"it takes {len(tiling.tokens)} tokens, and max_model_len leaves room for "
                    f"{room}; lower size or unset do_image_splitting in mm_processor_kwargs"
                )
        digest = hashlib.sha256(repr((kind, frames[0].size, sizing)).encode())
        for frame in frames:
            digest.update(frame.tobytes())
        return _Picture(digest.digest(), tiling)

    def _film(self, video: Any) -> list[Image.Image]:
        is_frames = isinstance(video, list | tuple) or getattr(video, "ndim", None) == 4
        if not is_frames or not len(video):
            raise ValueError(
                f"a video must be a list or a 4-D array of frames; got {reprlib.repr(video)}"
            )
        frames = [read_image(frame, self.max_image_pixels) for frame in video]
        if len(sizes := {frame.size for frame in frames}) > 1:
            raise ValueError(f"a video's frames must be of one size; got {sorted(sizes)}")
        return frames

    def _spans(self, offset: int, picture: _Picture) -> list[ImageSpan]:
        tiling, pixels = picture.tiling, self._rendered.get(picture.key)
        if pixels is None:
            # A copy owns its memory, so the views below keep it, and its entry, alive.
            pixels = self._rendered.setdefault(picture.key, tiling.render().copy())
        return [
            ImageSpan(
                offset + start, tiling.tile_tokens, _tile_key(picture.key, tile), pixels[tile]
            )
            for tile, start in enumerate(tiling.offsets)
        ]


def pictures_in(messages: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The `multi_modal_data` of a conversation that has been rendered without error."""
    data: dict[str, list[Any]] = {}
    for index, message in enumerate(messages):
        content = message.get("content")
        for part in content if isinstance(content, list | tuple) else ():
            if isinstance(part, str) or (kind := part["type"]) == "text":
                continue
            if (source := part.get(kind)) is None:
                raise ValueError(
                    f"messages[{index}]: a part of type {kind!r} needs the key {kind!r}"
                )
            if kind == "image_url":
                source = data_url_bytes(
                    source.get("url") if isinstance(source, Mapping) else source
                )
            data.setdefault("video" if kind == "video" else "image", []).append(source)
    return data


def _listed(kind: str, given: Any) -> list[Any]:
    """One picture or several, as a list. A bare list of frames is one video."""
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        is_batch = getattr(given, "ndim", None) == (5 if kind == "video" else 4)
        return list(given) if is_batch else [given]
    if kind == "video" and given:
        first = given[0]
        if not isinstance(first, list | tuple) and getattr(first, "ndim", None) != 4:
            return [given]
    return list(given)


def _locate(
    tokens: np.ndarray, placeholder: int, kind: str, pictures: list[_Picture]
) -> list[tuple[int, int, _Picture]]:
    """The tokens that each picture replaces: one placeholder, or its expansion already made."""
    marks = np.flatnonzero(tokens == placeholder).tolist()
    if len(marks) == len(pictures):
        return [(at, at + 1, picture) for at, picture in zip(marks, pictures, strict=True)]

    counts = [len(p.tiling.offsets) * p.tiling.tile_tokens for p in pictures]
    found, used = [], 0
    for picture, count in zip(pictures, counts, strict=True):
        if used == len(marks):
            break
        at, expansion = marks[used], picture.tiling.tokens
        start = at - picture.tiling.offsets[0]
        if np.array_equal(tokens[max(start, 0) : start + len(expansion)], expansion):
            found.append((start, start + len(expansion), picture))
            used += count
        elif at + 1 not in marks and placeholder not in tokens[max(at - 1, 0) : at]:
            found.append((at, at + 1, picture))  # a new turn's, after earlier turns' expanded ones
            used += 1
    if len(found) == len(pictures) and used == len(marks):
        return found
    raise ValueError(
        f"the prompt has {len(marks)} {kind} placeholder tokens (id {placeholder}), but "
        f"multi_modal_data has {len(pictures)} {kind}s, which expand to {sum(counts)} tokens; "
        f"give each {kind} one placeholder, or exactly its expansion"
        + (f" of {counts}" if len(counts) > 1 else "")
    )


def _positions(length: int, placed: list[tuple[int, _Picture]]) -> np.ndarray | None:
    """M-RoPE: a picture starts where the text left off, and text resumes past its highest."""
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for offset, picture in placed:
        if (own := picture.tiling.positions) is None:
            return None
        stop = offset + own.shape[1]
        positions[:, offset:stop] = positions[0, offset] + own
        positions[:, stop:] += own.max() + 1 - own.shape[1]
    return positions


def _tile_key(picture: bytes, tile: int) -> bytes:
    return hashlib.sha256(picture + tile.to_bytes(4)).digest()
