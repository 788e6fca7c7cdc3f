import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from jaxserve.vision.images import data_url_bytes, read_image
from tests.vision.reference import noise

ORANGE = (255, 102, 0)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def assert_is_plain(image, colour):
    assert (image.mode, image.size) == ("RGB", (12, 8))
    assert np.abs(np.asarray(image).astype(int) - colour).max() <= 3


@pytest.mark.parametrize(
    "format, mode",
    [
        ("PNG", "RGB"),
        ("JPEG", "RGB"),
        ("WEBP", "RGB"),
        ("GIF", "P"),
        ("PNG", "P"),
        ("JPEG", "CMYK"),
    ],
)
def test_each_format_keeps_its_colour(format, mode):
    assert_is_plain(
        read_image(saved(Image.new("RGB", (12, 8), ORANGE).convert(mode), format)), ORANGE
    )


@pytest.mark.parametrize(
    "mode, fill, options, colour",
    [
        ("L", 90, {}, 90),
        ("1", 1, {}, 255),
        ("I;16", 90 * 257, {}, 90),
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("LA", (0, 128), {}, 127),
        ("P", 0, dict(transparency=0), 255),
    ],
)
def test_grey_stays_grey_and_transparency_shows_white(mode, fill, options, colour):
    assert_is_plain(read_image(saved(Image.new(mode, (12, 8), fill), **options)), colour)


def test_a_photograph_is_turned_upright_once_and_its_source_is_untouched():
    image, exif = noise(12, 8), Image.Exif()
    exif[0x0112] = 6
    opened = Image.open(io.BytesIO(saved(image, exif=exif)))
    upright = np.rot90(np.asarray(image), -1)
    np.testing.assert_array_equal(read_image(opened), upright)
    np.testing.assert_array_equal(read_image(read_image(saved(image, exif=exif))), upright)
    assert opened.size == (12, 8)


def test_paths_and_arrays_give_the_same_pixels(tmp_path):
    pixels = np.array(noise(12, 8))
    (path := tmp_path / "a.png").write_bytes(saved(noise(12, 8)))
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    channels_first = torch.tensor(pixels).permute(2, 0, 1)
    for source in (path, str(path), data_url_bytes(url), pixels, pixels / 255, channels_first):
        np.testing.assert_array_equal(read_image(source), pixels)


def test_a_large_image_is_refused_before_it_is_decoded(monkeypatch):
    file = saved(Image.new("1", (4000, 4000)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(ValueError, match=r"1000000 pixels; got 4000x4000"):
        read_image(file, max_pixels=1_000_000)


@pytest.mark.parametrize(
    "source, message",
    [
        (saved(noise(64, 64))[:2000], "damaged"),
        (saved(noise(64, 64), "JPEG")[:2000], "damaged"),
        (saved(noise(8, 8), "PPM"), "cannot be read"),
        (b"", "cannot be read"),
        ("absent.png", "'absent.png' is not a file"),
        (np.zeros((8, 8, 7), np.uint8), r"shape \(8, 8, 7\)"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (np.full((8, 8, 3), 2000.0), "floats from 0 to 1"),
        (np.full((8, 8, 3), np.nan), "floats from 0 to 1"),
        (7, "must be a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_explained(source, message):
    with pytest.raises(ValueError, match=message):
        read_image(source)
