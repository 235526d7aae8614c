"""Runs the encoder for new sequences, and knows which of its keys each token sees."""

from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from stateline.cache.page_pool import CachedEncoderOutput
from stateline.kernels import Arena, Context
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.layers.encoder import CrossAttention
from stateline.protocol.worker_messages import EncoderInput, NewSequence

_FOREVER = 2**31 - 1


class EncoderRunner:
    """A sequence's inputs lie one after another, so a token sees one range of keys."""

    def __init__(self, decoder: Decoder, context: Context, arena: Arena) -> None:
        self.encoder = decoder.encoder
        self.layers = [layer for layer in decoder.modules() if isinstance(layer, CrossAttention)]
        self.context = context
        self.arena = arena
        self.views: dict[int, list[tuple[range, range]]] = {}  # by row: positions, and their keys
        self.generated_ranges = np.zeros((len(arena.cross_table), 2), np.int32)

    def admit(self, new: NewSequence) -> None:
        row = new.row
        self.views[row], first_key = [], 0
        for given, kept in zip_longest(new.encoder_inputs, new.cached_encoder_outputs):
            keys = range(first_key, first_key + given.length)
            end = _FOREVER if given.end_position is None else given.end_position
            self.views[row].append((range(given.first_position, end), keys))
            self._fill(given, kept or CachedEncoderOutput([], False), row, keys)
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

    def _fill(self, given: EncoderInput, kept: CachedEncoderOutput, row: int, keys: range) -> None:
        """An input need not start at a page's start, so a kept one is copied and not shared."""
        table = self.arena.cross_table
        own = self._slots(table[row], keys)
        places = [own]
        if kept.pages:
            places.append(self._slots(upload(kept.pages, table.device), range(len(keys))))
        if kept.filled:
            for stored in (self.arena.cross[layer.kv] for layer in self.layers):
                stored.keys[own], stored.values[own] = stored.gather(*places[1])
            return
        encoded = self._encode(given)
        for layer in self.layers:
            stored = self.arena.cross[layer.kv]
            keys_and_values = layer.keys_and_values(encoded, self.context)
            for slots in places:
                stored.keys[slots], stored.values[slots] = keys_and_values

    def _encode(self, given: EncoderInput) -> Tensor:
        assert self.encoder is not None
        device = self.arena.bytes.device
        data = {name: upload(array, device, array.dtype) for name, array in given.data.items()}
        return self.encoder(data, given.length, self.context)

    def _slots(self, pages: Tensor, keys: range) -> tuple[Tensor, Tensor]:
        key = torch.arange(keys.start, keys.stop, device=pages.device)
        page_tokens = self.arena.layout.cross_page_tokens
        return pages[key // page_tokens].long(), key % page_tokens
