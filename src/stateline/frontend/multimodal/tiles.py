"""Fits a picture to a grid of square tiles, as Mllama's authors do.

The tiles stay bytes, a quarter of the size of floats, and the device normalises them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from stateline.config import checks
from stateline.errors import InvalidArgumentError, ModelLoadError

# The published models' settings, for random weights that come with none.
PUBLISHED = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class Tiler:
    """Resizes an image and cuts it into tiles for Mllama's vision encoder.

    `vision` is the config's `vision_config`, and `settings` is preprocessor_config.json.
    """

    def __init__(self, vision: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self.side = side = vision.get("image_size") or 448
        self.tile_tokens = (side // (vision.get("patch_size") or 14)) ** 2 + 1
        most = vision.get("max_num_tiles") or 4
        self.grids = [(rows, n) for rows in range(1, most + 1) for n in range(1, most // rows + 1)]
        required = {
            "size": {"height": side, "width": side},
            "max_image_tiles": most,
            "do_resize": True,
            "do_pad": True,
        }
        try:
            for key, value in required.items():
                if settings.get(key) not in (None, value):
                    raise checks.invalid(key, f"{value} for this model", settings[key])
            self.resample = checks.integer("resample", settings.get("resample", 2), 0, 5)
            self.scale, self.shift = _normalisation(settings)
        except InvalidArgumentError as error:
            raise ModelLoadError(
                f"In preprocessor_config.json, {error} Correct the file, or download it again."
            ) from None

    def cut(self, image: Image.Image) -> tuple[dict[str, np.ndarray], int]:
        """Return what the vision tower takes, and the number of tokens that it will give."""
        side, grid = self.side, self._choose_grid(*image.size)
        rows, columns = grid
        canvas = Image.new("RGB", (columns * side, rows * side))
        canvas.paste(image.resize(self._fit(image.size, canvas.size), self.resample))
        tiles = np.array(canvas).reshape(rows, side, columns, side, 3).swapaxes(1, 2)
        data = {
            "tiles": np.ascontiguousarray(tiles.reshape(-1, side, side, 3)),
            "scale": self.scale,
            "shift": self.shift,
            "grid": np.array([self.grids.index(grid) + 1]),
        }
        return data, rows * columns * self.tile_tokens

    def _choose_grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the tightest grid that holds the image, or else the one that shrinks it least."""

        def cost(grid: tuple[int, int]) -> tuple[bool, float, int]:
            rows, columns = grid
            zoom = min(rows * self.side / height, columns * self.side / width)
            return zoom < 1, abs(zoom - 1), rows * columns

        return min(self.grids, key=cost)

    def _fit(self, size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
        """Return the size to resize to, in proportion. A small image grows to span one tile."""
        width, height = size
        box_width = min(max(width, self.side), canvas[0])
        box_height = min(max(height, self.side), canvas[1])
        across, down = box_width / width, box_height / height
        if across < down:
            return box_width, max(1, min(math.floor(height * across), box_height))
        return max(1, min(math.floor(width * down), box_width)), box_height


def _normalisation(settings: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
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
