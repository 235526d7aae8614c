"""Runs the encoder for new sequences, and knows which of its keys each token sees."""

import numpy as np
import torch

from stateline.kernels import Arena, Context
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.layers.encoder import CrossAttention
from stateline.plan import Admission, EncoderInput

_FOREVER = 2**31 - 1


class CrossMemory:
    """A sequence's inputs lie one after another, so a token sees one range of keys."""

    def __init__(self, decoder: Decoder, context: Context, arena: Arena) -> None:
        self.encoder = decoder.encoder
        self.layers = [layer for layer in decoder.modules() if isinstance(layer, CrossAttention)]
        self.context = context
        self.arena = arena
        self.views: dict[int, list[tuple[range, range]]] = {}  # by row: positions, and their keys
        self.generated_ranges = np.zeros((len(arena.cross_table), 2), np.int32)

    def admit(self, admission: Admission) -> None:
        row, table = admission.row, self.arena.cross_table
        table[row, : len(admission.cross_pages)] = upload(admission.cross_pages, table.device)
        self.views[row], first_key = [], 0
        for given in admission.encoder_inputs:
            keys = range(first_key, first_key + given.length)
            end = _FOREVER if given.end_position is None else given.end_position
            self.views[row].append((range(given.first_position, end), keys))
            self._encode(given, row, keys)
            first_key = keys.stop
        self.generated_ranges[row] = self.ranges(row, _FOREVER - 1, 1)

    def ranges(self, row: int, start: int, size: int) -> np.ndarray:
        """[position, (first, end)], with zeros where a position sees no input."""
        ranges = np.zeros((size, 2), np.int32)
        for positions, keys in self.views[row]:
            seeing = ranges[max(positions.start - start, 0) : max(positions.stop - start, 0)]
            seeing[seeing[:, 1] == 0, 0] = keys.start
            seeing[:, 1] = keys.stop
        return ranges

    def _encode(self, given: EncoderInput, row: int, keys: range) -> None:
        assert self.encoder is not None
        table, page_tokens = self.arena.cross_table, self.arena.layout.cross_page_tokens
        data = {
            name: upload(array, table.device, array.dtype) for name, array in given.data.items()
        }
        encoded = self.encoder(data, given.length, self.context)
        key = torch.arange(keys.start, keys.stop, device=table.device)
        slots = table[row][key // page_tokens].long(), key % page_tokens
        for layer in self.layers:
            stored = self.arena.cross[layer.kv]
            stored.keys[slots], stored.values[slots] = layer.keys_and_values(encoded, self.context)
