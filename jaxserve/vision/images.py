"""Images as people have them, turned into upright RGB."""

from __future__ import annotations

import base64
import io
import os
import reprlib
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 64_000_000
# Pillow knows dozens more, some of which it hands to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_NORMALIZED = 4  # no pixel is this many standard deviations above the mean
_OVERSHOOT = 64  # how far past black and white a bicubic resize of floats may go
# A PIL image reads its file on first use, and the same one may come to several threads at once.
_LOADING = threading.Lock()


def read_image(source: Any, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Decode a file's bytes, a path, a PIL image or an array. The source is left as it was.

    An image of more than `max_pixels` is refused from its header, before it is decoded.
    """
    if isinstance(source, Image.Image):
        with _LOADING:
            return _decode(source, max_pixels)
    if isinstance(source, Mapping) and source.keys() == {"bytes", "path"}:  # a dataset's, undecoded
        source = source["bytes"] or source["path"]
    if isinstance(source, str):
        is_data = source[:5].lower() == "data:"
        source = data_url_bytes(source) if is_data else source.removeprefix("file://")
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_file(io.BytesIO(source), "the image", max_pixels)
    if isinstance(source, str | os.PathLike):
        name = f"image {reprlib.repr(os.fspath(source))}"
        if not os.path.isfile(source):
            raise ValueError(f"{name} is not a file; give a path, bytes, a PIL image or an array")
        return _read_file(os.fspath(source), name, max_pixels)
    if hasattr(source, "__array__"):
        pixels = _on_host(source)
        return _decode(_from_array(pixels, _white([pixels])), max_pixels)
    raise ValueError(
        f"an image must be a PIL image, an array, bytes or a path; got {reprlib.repr(source)}"
    )


def read_video(video: Any, max_pixels: int = MAX_PIXELS) -> list[Image.Image]:
    """Decode a list of images, or a 4-D array of them."""
    is_frames = isinstance(video, list | tuple) or getattr(video, "ndim", None) == 4
    if not is_frames or not len(video):
        raise ValueError(
            f"a video must be a list or a 4-D array of frames; got {reprlib.repr(video)}"
        )
    sources = [_on_host(frame) if hasattr(frame, "__array__") else frame for frame in video]
    # One scale for all the frames, since a dark one does not show which it is.
    white = _white([source for source in sources if isinstance(source, np.ndarray)])
    frames = []
    for source in sources:
        image = _from_array(source, white) if isinstance(source, np.ndarray) else source
        frames.append(read_image(image, max_pixels))
    sizes = {frame.size for frame in frames}
    if len(sizes) > 1:
        raise ValueError(f"a video's frames must be of one size; got {sorted(sizes)}")
    return frames


def data_url_bytes(url: Any) -> bytes:
    """The content of a `data:image/...;base64,` URL. Nothing is ever fetched."""
    header, _, content = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise not_a_data_url(url)
    try:
        return base64.b64decode(content)
    except ValueError as error:
        raise ValueError(f"image_url is not valid base64: {error}") from None


def not_a_data_url(url: Any) -> ValueError:
    return ValueError(
        f"image_url must be a base64 data URL; got {reprlib.repr(url)}. "
        'Or give the image itself, as {"type": "image", "image": ...}'
    )


def count_pixels(data: bytes, max_pixels: int) -> int:
    """From the header of an image's file, without decoding it."""
    with _open(io.BytesIO(data), "the image", max_pixels) as image:
        _check_pixels(image, max_pixels)
        return image.width * image.height


def _open(file: str | io.BytesIO, name: str, max_pixels: int) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} is over the limit of {max_pixels} pixels: {error}") from None
    except Exception:  # decoders raise many kinds of error on a damaged file
        raise ValueError(f"{name} cannot be read as any of {', '.join(FORMATS)}") from None


def _read_file(file: str | io.BytesIO, name: str, max_pixels: int) -> Image.Image:
    if isinstance(file, io.BytesIO):  # with nothing to close, the pixels need no copy
        return _decode(_open(file, name, max_pixels), max_pixels)
    with _open(file, name, max_pixels) as opened:
        image = _decode(opened, max_pixels)
        return image.copy() if image is opened else image


def _check_pixels(image: Image.Image, max_pixels: int) -> None:
    if not 0 < image.width * image.height <= max_pixels:
        raise ValueError(
            f"an image must have from 1 to {max_pixels} pixels; got {image.width}x{image.height}"
        )


def _decode(image: Image.Image, max_pixels: int) -> Image.Image:
    _check_pixels(image, max_pixels)
    try:
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        return _to_rgb(image)
    except Exception as error:
        raise ValueError(f"the image is damaged and cannot be decoded: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_host(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # PyTorch's, which may be on a GPU, or in bfloat16
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _white(arrays: list[np.ndarray]) -> int:
    """The value of white in arrays of floats: 1 or 255."""
    floats = [array for array in arrays if array.dtype.kind == "f" and array.size]
    low = np.min([array.min() for array in floats], initial=0)
    high = np.max([array.max() for array in floats], initial=0)
    if low >= 0 and high <= 1:
        return 1
    # Small values are those of a normalized image, unless they are whole, as in a dark one.
    is_scaled = high > _NORMALIZED or (low >= 0 and not any((a % 1).any() for a in floats))
    if is_scaled and low >= -_OVERSHOOT and high <= 255 + _OVERSHOOT:
        return 255
    raise ValueError(
        "an image array must hold floats from 0 to 1 or from 0 to 255, not normalized ones; "
        f"this one goes from {low:g} to {high:g}"
    )


def _from_array(array: np.ndarray, float_white: int) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[-1] not in channels and array.shape[0] in channels:
        array = np.moveaxis(array, 0, -1)
    has_channels = array.ndim == 3 and array.shape[-1] in channels
    if not array.size or not (array.ndim == 2 or has_channels):
        raise ValueError(
            "an image array must be [height, width], with 1, 3 or 4 channels after or before; "
            f"got shape {array.shape}"
        )
    if array.dtype.kind in "fb":
        white = float_white if array.dtype.kind == "f" else 1
        array = np.rint(array * (255 / white)).clip(0, 255)
    elif array.dtype.kind not in "iu" or not 0 <= array.min() <= array.max() <= 255:
        raise ValueError(
            "an image array must hold floats, or integers from 0 to 255; "
            f"this one, of {array.dtype}, does not"
        )
    array = array.astype(np.uint8, copy=False)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
