"""Finds the images and videos in what callers send, and the options that apply to each."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxserve.text.chat import as_dict
from jaxserve.vision.images import not_a_data_url

# Where a content part may hold its picture, besides under the name of its type.
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")
# Keys that do not bear on the pixels. `detail` is a hint about cost on OpenAI's service.
_WITHOUT_EFFECT = ("type", "detail", "uuid", "cache_control")
# Options that qwen-vl-utils and transformers give as a list, with an entry for each video.
_PER_VIDEO = ("fps", "video_metadata")


@dataclass(frozen=True)
class WithOptions:
    """A picture whose content part had `mm_processor_kwargs` of its own."""

    source: Any
    options: dict[str, Any]


class Entry(NamedTuple):
    """One image or video of `multi_modal_data`."""

    source: Any
    options: dict[str, Any]  # the `mm_processor_kwargs` that apply to it
    metadata: Mapping[str, Any]  # of the file that a video's frames were sampled from


def pictures_in(messages: Sequence[Any], with_options: bool = True) -> dict[str, list[Any]]:
    """The `multi_modal_data` of a conversation that has been rendered without error."""
    data: dict[str, list[Any]] = {}
    for index, message in enumerate(messages):
        content = as_dict(message).get("content")
        if not isinstance(content, list | tuple):
            continue
        for part in content:
            if isinstance(part, str) or part["type"] == "text":
                continue
            source, options = _read_part(f"messages[{index}]", part)
            if options and with_options:
                source = WithOptions(source, options)
            data.setdefault("video" if part["type"] == "video" else "image", []).append(source)
    return data


def _read_part(field: str, part: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    kind = part["type"]
    # A dataset's parts all have the same keys, with None for those that do not apply.
    given = {key: value for key, value in part.items() if value is not None}
    key = next((key for key in (kind, *_SOURCE_KEYS) if key in given), None)
    if key is None:
        raise ValueError(f"{field}: a part of type {kind!r} needs the key {kind!r}")
    source = given.pop(key)
    if key == "image_url":
        if isinstance(source, Mapping):
            given |= source
            source = given.pop("url", None)
        if not isinstance(source, str) or not source.lower().startswith("data:"):
            raise not_a_data_url(source)
    elif key == "base64" and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:;base64,{source}"
    return source, {key: value for key, value in given.items() if key not in _WITHOUT_EFFECT}


def as_list(kind: str, given: Any) -> list[Any]:
    """One picture or several, as a list. A bare list of frames is one video."""
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        is_batch = getattr(given, "ndim", None) == (5 if kind == "video" else 4)
        return list(given) if is_batch else [given]
    if kind == "video" and given:
        first = given[0]
        is_video = isinstance(first, list | tuple | WithOptions) or getattr(first, "ndim", 0) == 4
        if _has_metadata(given) or not is_video:
            return [given]
    return list(given)


def read_entry(kind: str, given: Any, options: Any, index: int, count: int) -> Entry:
    """The `index`th of a prompt's `count` images or videos. `options` are the whole prompt's."""
    if not isinstance(options, Mapping | None):
        raise ValueError(f"mm_processor_kwargs must be a dict; got {reprlib.repr(options)}")
    own = dict(options or {})
    for name in _PER_VIDEO:
        values = own.pop(name, None)
        if kind != "video" or values is None:
            continue
        if not isinstance(values, list | tuple):
            own[name] = values
        elif len(values) in (1, count):
            own[name] = values[index % len(values)]
        else:
            raise ValueError(
                f"mm_processor_kwargs: {name} has {len(values)} entries for {count} videos"
            )
    if isinstance(given, WithOptions):
        own |= given.options
        given = given.source
    if kind != "video":
        return Entry(given, own, {})
    metadata = own.pop("video_metadata", None)
    if _has_metadata(given):
        given, metadata = given
    fields, implied = _read_metadata(metadata)
    return Entry(given, own | implied, fields)


def _has_metadata(video: Any) -> bool:
    """Whether it is `(frames, metadata)`, with a dict or transformers' `VideoMetadata`."""
    if not isinstance(video, list | tuple) or len(video) != 2:
        return False
    frames, metadata = video
    has_frames = isinstance(frames, list | tuple) or getattr(frames, "ndim", None) == 4
    is_metadata = isinstance(metadata, Mapping | None) or hasattr(metadata, "total_num_frames")
    return has_frames and is_metadata


def _read_metadata(metadata: Any) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """Its fields, and the `mm_processor_kwargs` that they imply."""
    if metadata is None:
        return {}, {}
    try:
        fields = metadata if isinstance(metadata, dict) else vars(metadata)
        fps = fields.get("fps")
        indices = fields.get("frames_indices")
        total = fields.get("total_num_frames")
        if fps is not None and indices is not None and total is not None:
            fps = len(indices) / total * fps
    except (TypeError, ZeroDivisionError):
        raise ValueError(
            "a video's metadata must give fps, frames_indices and total_num_frames; "
            f"got {reprlib.repr(metadata)}"
        ) from None
    options = {"fps": fps, "do_sample_frames": fields.get("do_sample_frames")}
    return fields, {name: value for name, value in options.items() if value is not None}
