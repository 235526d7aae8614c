"""Reads an image processor's settings, from preprocessor_config.json, with no torch or Pillow."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from stateline.config import checks
from stateline.config.hf_config import Config
from stateline.errors import InvalidArgumentError, ModelLoadError

MAX_ASPECT_RATIO = 200  # of an image that is cut into patches
CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# transformers' defaults, which are Qwen2-VL's.
_PATCH_DEFAULTS = {
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "resample": 3,
    **CLIP_COLOURS,
}
# Qwen3-VL's published settings, for random weights that come with none.
_PUBLISHED_PATCHES = {
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "image_mean": 0.5,
    "image_std": 0.5,
}


class PatchShape(NamedTuple):
    """The patches that a vision tower takes, under the names that its processor has for them."""

    patch_size: int  # pixels along a side
    temporal_patch_size: int  # frames
    merge_size: int  # a square of so many patches along a side becomes one token

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size


class PatchSettings:
    """How to resize and normalise an image for a tower that takes any whole number of patches.

    Empty `settings` stand for the published ones. `areas` are the user's `mm_processor_kwargs`.
    """

    def __init__(
        self, settings: Mapping[str, Any], shape: PatchShape, areas: Mapping[str, int]
    ) -> None:
        self.token_side = shape.token_side
        given = {key: value for key, value in settings.items() if value is not None}
        settings = _PATCH_DEFAULTS | (given or _PUBLISHED_PATCHES | shape._asdict())
        with blaming_the_file():
            require_settings(settings, shape._asdict() | {"do_resize": True})
            self.resample = checks.integer("resample", settings["resample"], 0, 5)
            self.scale, self.shift = read_normalisation(settings)
            self.min_pixels = _read_area(settings, "min_pixels", "shortest_edge", 1)
            self.max_pixels = _read_area(settings, "max_pixels", "longest_edge", self.min_pixels)
        self.min_pixels = areas.get("min_pixels", self.min_pixels)
        self.max_pixels = areas.get("max_pixels", self.max_pixels)
        if self.min_pixels > self.max_pixels:
            raise InvalidArgumentError(
                f"With mm_processor_kwargs, an image's min_pixels ({self.min_pixels:,}) is above "
                f"its max_pixels ({self.max_pixels:,}). Set both."
            )

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Return an image's rows and columns of tokens: the nearest with an area in range."""
        side, area = self.token_side, height * width
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            rows, columns = (max(math.floor(n / shrink / side), 1) for n in (height, width))
        elif rows * columns * side**2 < self.min_pixels:
            zoom = math.sqrt(self.min_pixels / area)
            rows, columns = (math.ceil(n * zoom / side) for n in (height, width))
        return rows, columns

    @property
    def most_tokens(self) -> int:
        """A bound on any `grid`. Rounding a thin image's sides up can take it past `max_pixels`."""
        least, most = (area / self.token_side**2 for area in (self.min_pixels, self.max_pixels))
        one_row = math.sqrt(most * MAX_ASPECT_RATIO)
        long_side = math.sqrt(least * MAX_ASPECT_RATIO)
        return math.ceil(max(most, one_row, (long_side + 1) * (least / long_side + 1)))


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Report a setting that fails its check as a fault of the model's files."""
    try:
        yield
    except InvalidArgumentError as error:
        raise ModelLoadError(
            f"In preprocessor_config.json, {error} Correct the file, or download it again."
        ) from None


def require_settings(settings: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    for key, value in required.items():
        if settings.get(key) not in (None, value):
            raise checks.invalid(key, f"{value} for this model", settings[key])


def read_normalisation(settings: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return each colour's scale and shift, which turn a byte into the model's input."""
    factor, mean, spread = 1.0, np.zeros(3), np.ones(3)
    if checks.flag("do_rescale", settings.get("do_rescale", True)):
        factor = checks.number("rescale_factor", settings.get("rescale_factor", 1 / 255), 0)
    if checks.flag("do_normalize", settings.get("do_normalize", True)):
        mean = _colours("image_mean", settings.get("image_mean", 0.5), positive=False)
        spread = _colours("image_std", settings.get("image_std", 0.5), positive=True)
    return (factor / spread).astype(np.float32), (-mean / spread).astype(np.float32)


def _colours(name: str, given: object, positive: bool) -> np.ndarray:
    values = given if isinstance(given, list) and len(given) == 3 else [given] * 3
    return np.array([checks.number(name, value, 0, exclude_low=positive) for value in values])


def _read_area(settings: Mapping[str, Any], key: str, key_in_size: str, least: int) -> int:
    """Despite their names, the edges in `size` are areas too. The older key wins."""
    if key in settings:
        return checks.integer(key, settings[key], least)
    size = settings["size"] if isinstance(settings["size"], Mapping) else {}
    return checks.integer(f"size.{key_in_size}", size.get(key_in_size), least)


def read_image_token_id(config: Config) -> int:
    return config.count("image_token_id", 248_056)


def read_patch_shape(vision: Config) -> PatchShape:
    """Read a config's `vision_config`."""
    sizes = {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2}
    return PatchShape(*(vision.size(key, default) for key, default in sizes.items()))
