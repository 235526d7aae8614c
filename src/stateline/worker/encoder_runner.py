"""Runs the encoder for new sequences, and knows which of its keys each token sees."""

from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from stateline.cache.page_pool import CachedEncoderOutput
from stateline.kernels import Arena, Context, Kernels
from stateline.kernels.lora_batch import LoRABatch
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.layers.encoder import EncoderReader
from stateline.protocol.worker_messages import MAX_LENGTH, EncoderInput, NewSequence
from stateline.worker.inline_images import InlineImages


class EncoderRunner:
    """Fills each new sequence's cross-attention KV, from the encoder or from the cache.

    A sequence's inputs lie one after another there, so a token sees one range of keys. If its
    images are `inline`, their features lie there in place of keys.
    """

    def __init__(self, decoder: Decoder, kernels: Kernels, arena: Arena) -> None:
        self.encoder = decoder.encoder
        self.layers = [layer for layer in decoder.modules() if isinstance(layer, EncoderReader)]
        self.context = Context(kernels)
        self.arena = arena
        self.visible: dict[int, list[tuple[range, range]]] = {}  # by row: positions and their keys
        self.decode_ranges = np.zeros((len(arena.cross_table), 2), np.int32)  # by row
        self.inline = InlineImages(arena) if decoder.inlines_images else None

    def add_sequence(self, new: NewSequence, lora: LoRABatch | None = None) -> None:
        row, self.context.lora = new.row, lora
        self.visible[row], first_key = [], 0
        for item, cached in zip_longest(new.encoder_inputs, new.cached_encoder_outputs):
            keys = range(first_key, first_key + item.length)
            end = MAX_LENGTH if item.end_position is None else item.end_position
            self.visible[row].append((range(item.first_position, end), keys))
            if item.is_needed_from(new.position):
                self._fill(item, cached or CachedEncoderOutput([], False), row, keys)
            first_key = keys.stop
        if self.inline:
            self.inline.add_sequence(new)
        else:
            self.decode_ranges[row] = self.ranges(row, MAX_LENGTH - 1, 1)

    def ranges(self, row: int, start: int, size: int) -> np.ndarray:
        """The keys that each position sees, as [position, (first, end)]. Zeros if it sees none."""
        ranges = np.zeros((size, 2), np.int32)
        for positions, keys in self.visible[row]:
            seeing = ranges[max(positions.start - start, 0) : max(positions.stop - start, 0)]
            seeing[seeing[:, 1] == 0, 0] = keys.start
            seeing[:, 1] = keys.stop
        return ranges

    def _fill(self, item: EncoderInput, cached: CachedEncoderOutput, row: int, keys: range) -> None:
        """Write one input's KV. A cached one is copied, not shared, as it may start mid-page."""
        table = self.arena.cross_table
        own = self._slots(table[row], keys)
        places = [own]
        if cached.pages:
            places.append(self._slots(upload(cached.pages, table.device), range(len(keys))))
        if cached.filled:
            for stored in (self.arena.cross[layer.kv] for layer in self.layers):
                stored.copy(places[1], own)
            return
        encoded = self._encode(item)
        for layer in self.layers:
            stored = self.arena.cross[layer.kv]
            keys_and_values = layer.keys_and_values(encoded, self.context)
            for slots in places:
                stored.store(slots, *keys_and_values, layer.kv_scales.fixed)

    def _encode(self, item: EncoderInput) -> Tensor:
        assert self.encoder is not None
        device = self.arena.bytes.device
        data = {name: upload(array, device, array.dtype) for name, array in item.data.items()}
        return self.encoder(data, item.length, self.context)

    def _slots(self, pages: Tensor, keys: range) -> tuple[Tensor, Tensor]:
        key = torch.arange(keys.start, keys.stop, device=pages.device)
        page_tokens = self.arena.layout.cross_page_tokens
        return pages[key // page_tokens].long(), key % page_tokens
