"""Lays out a step's tokens, and packs them into one array that reaches the device in one copy."""

from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Arena, Kernels, Step
from stateline.kernels.interface.drafts import DraftTokens
from stateline.kernels.step import SCAN_CHUNK, SPAN_OFFSET, ImageTokens, Span
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.worker.encoder_runner import EncoderRunner

Array = TypeVar("Array", np.ndarray, Tensor)


class BatchShape(NamedTuple):
    """The counts that a step's launches depend on, and so the key of a CUDA graph."""

    tokens: int
    single_token_spans: int
    multi_token_spans: int = 0
    scan_chunks: int = 0  # of CHUNK positions, that the multi-token spans touch

    def can_pad(self, real: "BatchShape") -> bool:
        """Whether a batch of the `real` shape can be padded to this one.

        Spare scan chunks need an empty multi-token span to belong to. And under PDL no launch may
        be all padding, so a kind of span is in both shapes or in neither.
        """
        if real.tokens > self.tokens or real.scan_chunks > self.scan_chunks:
            return False
        single, real_single = self.single_token_spans, real.single_token_spans
        multi, real_multi = self.multi_token_spans, real.multi_token_spans
        return (0 < real_single <= single or real_single == single == 0) and (
            0 < real_multi < multi or real_multi == multi == 0
        )


class InputBatch:
    """A step's tokens in order: `query_len` for each decoding row, then the chunks, shortest first.

    A draft model sets `after_drafts` when its rows continue from drafts. Those may yet be
    rejected, so they must not be folded into a recurrent state.
    """

    def __init__(
        self,
        step: SchedulerOutput,
        encoder_runner: EncoderRunner | None = None,
        after_drafts: bool = False,
    ) -> None:
        inline = encoder_runner.inline if encoder_runner else None
        self.cross_attention = None if inline else encoder_runner
        self.inline = inline if inline and inline.images else None  # text alone pays nothing
        self.after_drafts = after_drafts
        self.drafts: DraftTokens | None = None
        self.adapter_slots: np.ndarray | None = None  # of each token, if LoRA is on
        self.drafts_next = step.drafts_next
        self.decode_rows, self.query_len = step.decode_rows, step.query_len
        self.chunks: list[tuple[PrefillChunk, int]] = []  # each with the index of its first token
        tokens, multi, scan_chunks = len(step.decode_rows) * step.query_len, 0, 0
        for chunk in sorted(step.chunks, key=lambda chunk: len(chunk.token_ids)):
            self.chunks.append((chunk, tokens))
            tokens += len(chunk.token_ids)
            if count := self._count_scan_chunks(chunk):
                multi += 1
                scan_chunks += count
        single = len(step.decode_rows) + len(step.chunks) - multi
        self.shape = BatchShape(tokens, single, multi, scan_chunks)

    @property
    def rows(self) -> list[int]:
        return self.decode_rows + [chunk.row for chunk, _ in self.chunks]

    @property
    def has_image_tokens(self) -> bool:
        inline = self.inline
        return inline is not None and any(inline.touches_an_image(it) for it, _ in self.chunks)

    def image_tokens(self, packed: "PackedBatch") -> ImageTokens | None:
        if self.inline and self.has_image_tokens:
            return self.inline.image_tokens(self.chunks, packed.buffers.rope_offsets)
        return None

    @cached_property
    def logits_indices(self) -> list[int]:
        """The tokens that need logits, in the order in which they are used: the decoding rows'
        tokens, the last token of each chunk that samples, and the scored prompt tokens."""
        indices = list(range(len(self.decode_rows) * self.query_len))
        indices += [at + len(chunk.token_ids) - 1 for chunk, at in self.chunks if chunk.samples]
        for chunk, at in self.chunks:
            indices += range(
                at + chunk.first_logits_index, at + chunk.first_logits_index + len(chunk.targets)
            )
        return indices

    @property
    def reads_only_last_tokens(self) -> bool:
        """Whether each of `logits_indices` ends a span: none has drafts or scored prompt tokens."""
        return self.query_len == 1 and not any(chunk.targets for chunk, _ in self.chunks)

    def for_each_token(self, by_row: np.ndarray) -> np.ndarray:
        """Repeat each row's value for each of its tokens."""
        sizes = [self.query_len] * len(self.decode_rows)
        return by_row[self.rows].repeat(sizes + [len(chunk.token_ids) for chunk, _ in self.chunks])

    def padded_logits_indices(self) -> list[int] | None:
        """`logits_indices` padded to a power of two, or None if that is no fewer than all tokens.

        The warm-up has loaded cuBLAS's kernels for those counts, and loading one drains the device.
        """
        if not self.chunks:
            return None
        indices = self.logits_indices
        count = 1 << max(len(indices) - 1, 0).bit_length()
        return indices + [0] * (count - len(indices)) if count < self.shape.tokens else None

    def select_for_logits(self, hidden: Tensor) -> Tensor:
        """The hidden states of `logits_indices`, perhaps followed by rows that nobody reads."""
        pruned = len(hidden) < self.shape.tokens  # the forward pass has already gathered them
        if pruned or not self.chunks:
            return hidden
        indices = self.logits_indices
        in_place = indices == list(range(len(indices)))
        return hidden if in_place else hidden[upload(indices, hidden.device)]

    def pack(self, padded: BatchShape | None = None) -> "PackedBatch":
        """Fill in the model's inputs, for the batch's own shape or a graph's `padded` one.

        Padding adds empty spans after the real ones of each kind, and tokens after all.
        """
        decoding, query_len, shape = len(self.decode_rows), self.query_len, padded or self.shape
        packed, encoder, inline = PackedBatch(shape, query_len), self.cross_attention, self.inline
        spans, scan_chunk_indices, cross_ranges, token_ids, _, offsets, kv_slots, _ = packed.buffers
        if self.adapter_slots is not None:
            packed.buffers.adapter_slots[: self.shape.tokens] = self.adapter_slots

        spans[:decoding, SPAN_OFFSET.row] = self.decode_rows
        spans[:decoding, SPAN_OFFSET.first_token] = np.arange(0, decoding * query_len, query_len)
        spans[:decoding, SPAN_OFFSET.size] = query_len
        spans[:decoding, SPAN_OFFSET.settled] = -self.after_drafts
        # `prepare_inputs` fills in these tokens, and the real KV slots.
        token_ids[: decoding * query_len] = -1
        kv_slots[:] = -1
        if encoder:
            ranges = encoder.decode_ranges[self.decode_rows]
            cross_ranges[: decoding * query_len] = ranges.repeat(query_len, axis=0)
        if inline:
            by_row = inline.decode_offsets[self.decode_rows]
            offsets[: decoding * query_len] = by_row.repeat(query_len)

        scan_chunk_indices[:, 0] = len(spans) - 1  # spare ones belong to the last, empty span
        empty_spans, done = shape.single_token_spans - self.shape.single_token_spans, 0
        for ordinal, (chunk, first) in enumerate(self.chunks, start=decoding):
            size, count = len(chunk.token_ids), self._count_scan_chunks(chunk)
            index = ordinal + (empty_spans if count else 0)
            spans[index] = Span(chunk.row, first, size, done, settled=size - 1, start=chunk.start)
            token_ids[first : first + size] = chunk.token_ids
            scan_chunk_indices[done : done + count, 0] = index
            scan_chunk_indices[done : done + count, 1] = np.arange(count)
            done += count
            if encoder:
                cross_ranges[first : first + size] = encoder.ranges(chunk.row, chunk.start, size)
            if inline:
                offsets[first : first + size] = inline.text_offset(chunk.row, chunk.start)
        return packed

    def _count_scan_chunks(self, chunk: PrefillChunk) -> int:
        """Zero for a chunk that makes a single-token span."""
        if len(chunk.token_ids) == self.query_len == 1:
            return 0
        return -(-(chunk.start % SCAN_CHUNK + len(chunk.token_ids)) // SCAN_CHUNK)


class InputBuffers(NamedTuple, Generic[Array]):
    """The parts of a packed array. Each becomes the field of `Step` that has its name."""

    spans: Array
    scan_chunk_indices: Array
    cross_ranges: Array
    token_ids: Array
    positions: Array
    rope_offsets: Array
    kv_slots: Array
    adapter_slots: Array


class PackedBatch:
    """A batch's inputs as one int32 array on the host, and the views into its copy on a device."""

    def __init__(self, shape: BatchShape, query_len: int) -> None:
        tokens, single, multi, scan_chunks = shape
        self.single_token_spans, self.query_len = single, query_len
        spans = single + multi, len(Span._fields)
        self.shapes = [spans, (scan_chunks, 2), (tokens, 2), *[(tokens,)] * 5]
        # Triton compiles anew for a pointer that is not aligned to 16 bytes.
        sizes = (prod(shape) + -prod(shape) % 4 for shape in self.shapes)
        self.offsets = list(accumulate(sizes, initial=0))
        self.array = np.zeros(self.offsets[-1], np.int32)
        self.buffers = self._split(self.array)

    def add_drafts(self, on_device: Tensor, drafts: DraftTokens | None) -> None:
        """Write the drafts, which the host doesn't know, into the device's copy."""
        if drafts:
            buffers, (token_ids, counts) = self._split(on_device), drafts
            torch.add(counts, 1, out=buffers.spans[: len(counts), SPAN_OFFSET.size])
            buffers.token_ids[: token_ids.numel()] = token_ids.flatten()

    def step(self, on_device: Tensor, kernels: Kernels, arena: Arena) -> Step:
        """The forward batch that the layers get, over the device's copy."""
        return Step(
            kernels,
            arena,
            single_token_spans=self.single_token_spans,
            query_len=self.query_len,
            spans_cpu=self.buffers.spans,
            cross_ranges_cpu=self.buffers.cross_ranges,
            **self._split(on_device)._asdict(),
        )

    def _split(self, array: Array) -> InputBuffers[Array]:
        return InputBuffers._make(
            array[offset : offset + prod(shape)].reshape(shape)
            for offset, shape in zip(self.offsets, self.shapes, strict=False)
        )
