"""Places the images that take the place of tokens: their features, and their M-RoPE positions.

Under M-RoPE an image at position p gives its tokens (p, p + row, p + column), and text resumes at p
plus the image's longer side. The rest of the engine counts tokens, so RoPE's positions are kept as
offsets from that count.
"""

from typing import NamedTuple

import numpy as np

from stateline.kernels import Arena
from stateline.kernels.step import ImageTokens
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import MAX_LENGTH, NewSequence, PrefillChunk

_AXES = 3  # time, height and width


class _PlacedImage(NamedTuple):
    tokens: range  # in its sequence
    columns: int
    first_feature: int  # in its sequence's encoder memory


class InlineImages:
    """Knows where the images of each row lie among its tokens."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.images: dict[int, list[_PlacedImage]] = {}  # by row, if it has any
        self.decode_offsets = np.zeros(len(arena.cross_table), np.int32)  # by row

    def add_sequence(self, new: NewSequence) -> None:
        self.images.pop(new.row, None)
        first_feature = 0
        for given in new.encoder_inputs:
            tokens = range(given.first_position, given.first_position + given.length)
            placed = _PlacedImage(tokens, given.columns, first_feature)
            self.images.setdefault(new.row, []).append(placed)
            first_feature += given.length
        self.decode_offsets[new.row] = self.text_offset(new.row, MAX_LENGTH)

    def text_offset(self, row: int, position: int) -> int:
        """RoPE's offset for text at `position`, which each earlier image has lowered."""
        return sum(
            max(len(tokens) // columns, columns) - len(tokens)
            for tokens, columns, _ in self.images.get(row, ())
            if tokens.stop <= position
        )

    def touches_an_image(self, chunk: PrefillChunk) -> bool:
        """The token after an image counts, since a draft head pairs it with the image's last."""
        end = chunk.start + len(chunk.token_ids)
        images = self.images.get(chunk.row, ())
        return any(tokens.start < end and chunk.start <= tokens.stop for tokens, _, _ in images)

    def image_tokens(
        self, chunks: list[tuple[PrefillChunk, int]], text_offsets: np.ndarray
    ) -> ImageTokens:
        """Describe a step's images, given its chunks, and each token's offset if it were text."""
        offsets = np.tile(text_offsets[:, None], (2, 1, _AXES))  # each token's, and the previous's
        places = [np.zeros((0, 3), np.int64)]  # an image token's index, row and feature
        for chunk, first in chunks:
            positions = chunk.start + np.arange(-1, len(chunk.token_ids))
            own, features = self._locate(chunk.row, positions)
            offsets[:, first : first + len(chunk.token_ids)] = own[1:], own[:-1]
            (at,) = np.nonzero(features[1:] >= 0)
            places.append(np.stack((first + at, np.full_like(at, chunk.row), features[1:][at]), 1))
        table, page_tokens = self.arena.cross_table, self.arena.layout.cross_page_tokens
        indices, rows, feature = upload(np.concatenate(places), table.device).unbind(1)
        slots = table[rows, feature // page_tokens].long(), feature % page_tokens
        return ImageTokens(indices, slots, *upload(offsets, table.device, np.int32))

    def _locate(self, row: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions' offsets, [position, axis], and their features, or -1 for text."""
        offsets = np.zeros((len(positions), _AXES), np.int32)
        features = np.full(len(positions), -1)
        for tokens, columns, first_feature in self.images.get(row, ()):
            inside = (tokens.start <= positions) & (positions < tokens.stop)
            index = positions[inside] - tokens.start
            offsets[inside] += np.stack((0 * index, *divmod(index, columns)), 1) - index[:, None]
            offsets[positions >= tokens.stop] = self.text_offset(row, tokens.stop)
            features[inside] = first_feature + index
        return offsets, features
