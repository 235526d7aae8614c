"""Turns the forms that an image may take into upright RGB pictures. Nothing is ever fetched."""

import base64
import io
import reprlib

import numpy as np
from PIL import Image, ImageOps

from stateline.config import checks
from stateline.errors import InvalidArgumentError, StatelineError, UnsupportedArgumentError

MAX_PIXELS = 80_000_000
MAX_BYTES = 64 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run programs

Picture = Image.Image

_FORMS = "a PIL image, an array, a file's bytes or a data URL"
_CHANNELS = (1, 3, 4)


def read_image(name: str, given: object) -> Image.Image:
    """Decode an image to RGB, leaving the caller's copy as it is. Errors call it `name`."""
    if isinstance(given, str):
        given = _from_data_url(name, given)
    try:
        image = _open(name, given)
        _check_size(name, *image.size)  # from the header: no pixel is decoded yet
        return _to_rgb(name, ImageOps.exif_transpose(image))
    except StatelineError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, f"{MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise InvalidArgumentError(
            f"{name} is damaged, or in an unknown format. Pass one of {', '.join(FORMATS)}."
        ) from None
    except Exception as error:  # Pillow's decoders raise many classes
        raise InvalidArgumentError(
            f"{name} can't be decoded ({error}). Pass a whole, undamaged image."
        ) from error


def _from_data_url(name: str, url: str) -> bytes:
    if url[:5].lower() != "data:":
        raise UnsupportedArgumentError(
            f"{name} is {reprlib.repr(url)}, but remote URLs and local paths aren't supported. "
            f"Load it yourself, and pass {_FORMS}."
        )
    header, _, encoded = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise checks.invalid(name, "a data URL such as data:image/png;base64,...", url)
    if len(encoded) * 3 // 4 > MAX_BYTES + 2:  # two for the padding
        raise _too_large(name, f"{MAX_BYTES >> 20} MiB")
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise InvalidArgumentError(
            f"{name} has a data URL that isn't valid base64 ({error}). Encode the file again."
        ) from None


def _open(name: str, given: object) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, bytes | bytearray):
        if len(given) > MAX_BYTES:
            raise _too_large(name, f"{MAX_BYTES >> 20} MiB")
        return Image.open(io.BytesIO(given), formats=FORMATS)
    if hasattr(given, "__array__"):
        return _from_array(name, np.asarray(given))
    raise checks.invalid(name, _FORMS, given)


def _from_array(name: str, array: np.ndarray) -> Image.Image:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)  # torch's order
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS:
        raise checks.invalid(f"{name}'s shape", "(height, width, 1, 3 or 4 channels)", array.shape)
    _check_size(name, pixels.shape[1], pixels.shape[0])
    if pixels.dtype == np.uint16:
        pixels = pixels >> 8
    elif pixels.dtype.kind in "fb" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * 255.0)
    elif pixels.dtype != np.uint8:
        raise InvalidArgumentError(
            f"{name} has {pixels.dtype} values from {pixels.min()} to {pixels.max()}. "
            "Pass uint8, uint16, or floats from 0 to 1."
        )
    return Image.fromarray((pixels[..., 0] if pixels.shape[2] == 1 else pixels).astype(np.uint8))


def _to_rgb(name: str, image: Image.Image) -> Image.Image:
    if image.mode == "La":  # premultiplied grey, which Pillow converts to nothing else
        image = image.convert("LA")
    # Pillow's own conversion would clip deep greys to white, and not scale them.
    if image.mode.startswith("I"):
        image = _from_array(name, np.asarray(image).clip(0, 0xFFFF).astype(np.uint16))
    elif image.mode == "F":
        image = _from_array(name, np.asarray(image))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(f"{name}, at {width:,} by {height:,},", f"{MAX_PIXELS:,} pixels")
    if not width or not height:
        raise InvalidArgumentError(f"{name} is empty. Give it at least one pixel.")


def _too_large(name: str, limit: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is over the limit of {limit}. Scale it down.")
