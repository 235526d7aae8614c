"""Fits a picture to a grid of square tiles, as Mllama's authors do.

The tiles stay bytes, a quarter of the size of floats, and the device normalises them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from stateline.config import checks
from stateline.config.image_settings import blaming_the_file, read_normalisation, require_settings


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
        with blaming_the_file():
            require_settings(settings, required)
            self.resample = checks.integer("resample", settings.get("resample", 2), 0, 5)
            self.scale, self.shift = read_normalisation(settings)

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
