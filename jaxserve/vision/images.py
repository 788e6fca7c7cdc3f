"""Images as people have them, turned into upright RGB."""

from __future__ import annotations

import base64
import io
import os
import reprlib
import threading
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 64_000_000
# Pillow knows dozens more, some of which it hands to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# A PIL image reads its file on first use, and the same one may come to several threads at once.
_LOADING = threading.Lock()


def read_image(source: Any, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Decode a file's bytes, a path, a PIL image or an array. The source is left as it was.

    An image of more than `max_pixels` is refused from its header, before it is decoded.
    """
    if isinstance(source, Image.Image):
        with _LOADING:
            return _decode(source, max_pixels)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_file(io.BytesIO(source), "the image", max_pixels)
    if isinstance(source, str | os.PathLike):
        name = f"image {reprlib.repr(os.fspath(source))}"
        if not os.path.isfile(source):
            raise ValueError(f"{name} is not a file; give a path, bytes, a PIL image or an array")
        return _read_file(os.fspath(source), name, max_pixels)
    if hasattr(source, "__array__"):
        return _decode(_from_array(np.asarray(source)), max_pixels)
    raise ValueError(
        f"an image must be a PIL image, an array, bytes or a path; got {reprlib.repr(source)}"
    )


def data_url_bytes(url: Any) -> bytes:
    """The content of a `data:image/...;base64,` URL. Nothing is ever fetched."""
    header, _, content = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ValueError(
            f"image_url must be a base64 data URL; got {reprlib.repr(url)}. "
            'Or give the image itself, as {"type": "image", "image": ...}'
        )
    try:
        return base64.b64decode(content)
    except ValueError as error:
        raise ValueError(f"image_url is not valid base64: {error}") from None


def _read_file(file: str | io.BytesIO, name: str, max_pixels: int) -> Image.Image:
    try:
        opened = Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} is over the limit of {max_pixels} pixels: {error}") from None
    except Exception:  # decoders raise many kinds of error on a damaged file
        raise ValueError(f"{name} cannot be read as any of {', '.join(FORMATS)}") from None
    with opened:
        image = _decode(opened, max_pixels)
        return image.copy() if image is opened else image


def _decode(image: Image.Image, max_pixels: int) -> Image.Image:
    if not 0 < image.width * image.height <= max_pixels:
        raise ValueError(
            f"an image must have from 1 to {max_pixels} pixels; got {image.width}x{image.height}"
        )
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


def _from_array(array: np.ndarray) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[-1] not in channels and array.shape[0] in channels:
        array = np.moveaxis(array, 0, -1)
    has_channels = array.ndim == 3 and array.shape[-1] in channels
    if not array.size or not (array.ndim == 2 or has_channels):
        raise ValueError(
            "an image array must be [height, width], with 1, 3 or 4 channels after or before; "
            f"got shape {array.shape}"
        )
    if array.dtype != np.uint8:
        white = 255 if array.dtype.kind in "iu" else 1
        if array.dtype.kind not in "iufb" or not 0 <= array.min() <= array.max() <= white:
            raise ValueError(
                "an image array must hold integers from 0 to 255 or floats from 0 to 1; "
                f"this one, of {array.dtype}, does not"
            )
        array = np.rint(array * (255 / white)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
