import base64
import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from transformers import MllamaImageProcessorPil

from stateline import InvalidArgumentError, ModelLoadError
from stateline.config.image_settings import CLIP_COLOURS
from stateline.frontend.multimodal import images
from stateline.frontend.multimodal.tiles import Tiler
from tests.encoders import picture

PIXELS = np.asarray(picture(7, 5))


def read(given):
    image = images.read_image("The image", given)
    assert image.mode == "RGB"
    return np.asarray(image)


def saved(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def png_that_claims(width, height):
    """Its pixels are those of a tiny image, so decoding it would give another error."""
    png = saved(picture(7, 5))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


FORMS = {
    "pil": Image.fromarray(PIXELS),
    "array": PIXELS,
    "floats": PIXELS / 255,
    "16 bits": PIXELS.astype(np.uint16) * 257,
    "tensor": torch.tensor(PIXELS).permute(2, 0, 1),
    "file": saved(Image.fromarray(PIXELS)),
    "url": data_url(saved(Image.fromarray(PIXELS))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_picture(form):
    assert np.array_equal(read(FORMS[form]), PIXELS)


@pytest.mark.parametrize(
    ("mode", "value", "file_format", "colour"),
    [
        ("1", 1, "PNG", (255, 255, 255)),
        ("L", 90, "PNG", (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
        ("P", (10, 20, 30), "GIF", (10, 20, 30)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "PNG", (255, 204, 204)),
        ("CMYK", (255, 0, 255, 0), "TIFF", (0, 255, 0)),
    ],
)
def test_every_mode_becomes_rgb_on_white(mode, value, file_format, colour):
    assert (read(saved(Image.new(mode, (3, 2), value), file_format)) == colour).all()


def test_premultiplied_grey_is_laid_on_white():
    assert (read(Image.new("La", (3, 2), (20, 51))) == 20 + 204).all()


def test_a_palettes_transparent_entry_is_white():
    assert (read(saved(Image.new("P", (3, 2), (10, 20, 30)), transparency=0)) == 255).all()


def test_a_photograph_is_turned_upright_and_the_callers_is_not():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn clockwise
    given = Image.open(io.BytesIO(saved(Image.fromarray(PIXELS), exif=exif)))
    assert np.array_equal(read(given), np.rot90(PIXELS, -1))
    assert given.size == (7, 5)


BAD = {
    "unknown format": b"not a picture",
    "can't be decoded": saved(picture(70, 50))[:200],
    "9,000 by 9,000, is over the limit": png_that_claims(9000, 9000),
    "over the limit of 80,000,000 pixels": png_that_claims(60_000, 60_000),
    "10,000 by 10,000": np.broadcast_to(np.uint8(0), (10_000, 10_000)),
    "empty": Image.new("RGB", (0, 5)),
    "shape": np.zeros((5, 5, 5), np.uint8),
    "floats from 0 to 1": PIXELS * 1.0,
    "isn't valid base64": "data:image/png;base64,abcde",
    "a data URL such as": "data:image/png,abc",
    "remote URLs": "https://images.invalid/cat.png",
    "local paths": "cat.png",
    "must be a PIL image": 7,
}


@pytest.mark.parametrize("complaint", BAD)
def test_a_bad_image_is_refused(complaint):
    with pytest.raises(InvalidArgumentError, match=f"The image.*{complaint}"):
        read(BAD[complaint])


@pytest.mark.parametrize("form", [bytes, data_url])
def test_too_many_bytes_are_refused(monkeypatch, form):
    monkeypatch.setattr(images, "MAX_BYTES", 2**20)
    with pytest.raises(InvalidArgumentError, match="over the limit of 1 MiB"):
        read(form(bytes(2**20 + 9)))


@pytest.mark.parametrize("settings", [CLIP_COLOURS, {"resample": 3, "do_normalize": False}])
def test_tiles_equal_those_of_transformers(settings):
    theirs = MllamaImageProcessorPil(size={"height": 28, "width": 28}, **settings)
    ours = Tiler({"image_size": 28}, settings)
    sides, grids = (2, 13, 28, 29, 56, 57, 84, 100, 113, 400), set()
    for image in (picture(width, height) for width in sides for height in sides):
        expected, (data, length) = theirs(image), ours.cut(image)
        count = expected["num_tiles"][0][0]
        assert (data["grid"], length) == (expected["aspect_ratio_ids"][0, 0], count * 5)
        pixels = (data["tiles"] * data["scale"] + data["shift"]).transpose(0, 3, 1, 2)
        np.testing.assert_allclose(pixels, expected["pixel_values"][0, 0, :count], atol=1e-5)
        grids.add(data["grid"].item())
    assert len(grids) == 8


@pytest.mark.parametrize(
    ("key", "value"),
    [("size", {"height": 560, "width": 560}), ("do_pad", False), ("image_std", [1, 0, 1])],
)
def test_settings_that_cannot_be_followed_are_refused(key, value):
    with pytest.raises(ModelLoadError, match=f"preprocessor_config.json, {key}"):
        Tiler({}, {key: value})
