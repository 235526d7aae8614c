"""What the recurrences share as they walk through blocks of SCAN_BLOCK positions, in Triton.

A block is always computed whole: its earlier tokens come from the ring, and its later ones are
zeros. Between blocks the state stays as it would be stored.

Along its first axis, a kernel's grid has a span's *walkers*, which each take a part of the state,
and then its *writers*, which each copy one token's inputs into the ring.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.step import Step
from stateline.kernels.triton.common import SCAN_BLOCK, find_tile, only_if
from stateline.kernels.triton.pdl import with_pdl
from stateline.kernels.triton.spans import load_folds, load_span
from stateline.kernels.triton.state import (
    as_operand,
    dequantize,
    load_scales,
    quantize_state,
    times_operand,
)

_TILES_TO_A_COPY = constexpr(32)


def walk_kernel(*slots: str) -> Any:
    """`triton.jit` for the launches below, with no specialisation on a step or a layer."""
    shared = ["first_program", "first_span", "state_slot", "scale_slot"]
    return triton.jit(do_not_specialize=[*shared, *slots])


def walk_single_token(kernel: Any, walkers: int, step: Step, *args: Any, **options: Any) -> None:
    """The ring has entries to spare for these spans, so writers run beside the walkers."""
    if spans := step.single_token_spans:
        _launch(kernel, range(walkers + step.query_len), range(spans), step, args, options)


def walk_multi_token(kernel: Any, walkers: int, step: Step, *args: Any, **options: Any) -> None:
    """Writers come afterwards, since they may overwrite entries that the walkers read."""
    if spans := range(step.single_token_spans, len(step.spans)):
        for programs in (range(walkers), range(walkers, walkers + SCAN_BLOCK.value)):
            _launch(kernel, programs, spans, step, args, options)


def _launch(
    kernel: Any, programs: range, spans: range, step: Step, args: Any, options: dict[str, Any]
) -> None:
    """No product is fused with an addition, since each compilation may choose differently."""
    layout = step.arena.layout
    kernel[(len(programs), len(spans))](
        programs.start, spans.start, step.spans, step.arena.state_table, *args,
        STATE_PAGES=layout.state_pages, PAGE_BYTES=layout.page_bytes, RING=step.ring_entries,
        enable_fp_fusion=False, **options, **with_pdl(),
    )  # fmt: skip


@triton.jit
def find_work(
    first_program: tensor, first_span: tensor, spans: tensor, table: tensor,
    walkers: tensor, STATE_PAGES: constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether this program has work, its index, its sequence's pages, and its span.

    The span is (origin, folded, start, end, fold_to), where position p is token origin + p.
    For a writer, `start` is the position that it writes.
    """
    program, index = first_program + tl.program_id(0), first_span + tl.program_id(1)
    row, first_token, size, start = load_span(spans, index)
    folded, fold_to = load_folds(spans, index)
    origin, end = first_token - start, start + size
    start = tl.where(program < walkers, start, tl.maximum(start, fold_to) + program - walkers)
    return start < end, program, table + row * STATE_PAGES, (origin, folded, start, end, fold_to)


@triton.jit
def write_entry(
    source: tensor, STRIDE: constexpr, ring: tensor, slot: tensor, writer: tl.tuple,
    TILES: constexpr, WIDTH: constexpr, RING: constexpr, PAGE_BYTES: constexpr,
    ENTRY: constexpr = None, SHARED: constexpr = False,
) -> None:  # fmt: skip
    """Copy a writer's token: WIDTH channels into each of a ring's tiles, or the same if SHARED.

    `writer` is (pages, span). ENTRY is the size of an entry that holds more than this.
    """
    SIZE: constexpr = WIDTH if ENTRY is None else ENTRY
    AT_ONCE: constexpr = min(_power_of_two(TILES), _TILES_TO_A_COPY)
    pages, span = writer
    origin, _, position, _, _ = span
    source += (origin + position) * STRIDE
    channel = tl.arange(0, _power_of_two(WIDTH))[None, :]
    for first in range(0, TILES, AT_ONCE):
        tile = tl.minimum(tl.arange(0, AT_ONCE) + first, TILES - 1)[:, None]
        entries = find_tile(ring, pages, slot + tile, RING * SIZE, PAGE_BYTES)
        values = tl.load(source + tile * (0 if SHARED else WIDTH) + channel, channel < WIDTH)
        tl.store(entries + position % RING * SIZE + channel, values, channel < WIDTH)


@triton.constexpr_function
def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def load_block(inputs: tl.tuple, span: tl.tuple, position: tensor, RING: constexpr) -> tl.tuple:
    """Each input at some positions: from its ring, if it has one, then from the step, then zeros.

    An input is (pointer, stride, channel, width), followed by any ring and the size of its entries.
    """
    origin, _, start, end, _ = span
    loaded: tl.tuple = ()
    for index in tl.static_range(len(inputs)):
        source, stride, channel, width = inputs[index][:4]
        at = position[:, None] if len(channel.shape) == 2 else position
        source, exists = source + (origin + at) * stride, at < end
        if len(inputs[index]) == 4:
            exists &= at >= start
        else:
            ring, entry_size = inputs[index][4:]
            source = tl.where(at < start, ring + at.to(tl.uint32) % RING * entry_size, source)
        loaded += (tl.load(source + channel, only_if(channel < width, exists), 0.0),)
    return loaded


@triton.jit
def store_block(
    y: tensor, STRIDE: constexpr, channel: tensor, WIDTH: constexpr, span: tl.tuple,
    position: tensor, outputs: tensor,
) -> None:  # fmt: skip
    """Store [channel, position] outputs, for the positions that are in the step."""
    origin, _, start, end, _ = span
    at = position[:, None]
    is_new = (at >= start) & (at < end) & (channel < WIDTH)
    outputs = tl.trans(outputs.to(y.dtype.element_ty))
    tl.store(y + (origin + at) * STRIDE + channel, outputs, is_new)


@triton.jit
def open_state(
    tile: tensor, scales: tensor, span: tl.tuple, row: tensor, column: tensor,
    ROWS: constexpr, COLUMNS: constexpr,
) -> tl.tuple:  # fmt: skip
    """Some rows of a tile as they are stored, and each one's float32 scale."""
    written = only_if(span[1] > 0, row < ROWS)
    state = tl.load(tile + (row * COLUMNS + column), written & (column < COLUMNS), 0)
    return state, dequantize(tl.full(row.shape, 1.0, tl.float32), load_scales(scales, row, written))


@triton.jit
def read_state(state: tensor, scale: tensor, scales: tensor, vectors: tensor) -> tensor:
    """[row, token]: the state times each vector. As the left operand, it stays in registers."""
    operand, operand_scale = as_operand(vectors, scales)
    return times_operand(state, operand) * (scale * tl.trans(operand_scale))


@triton.jit
def round_state(
    exact: tensor, stores: tensor, tile: tensor, scales: tensor, row: tensor, column: tensor,
    ROWS: constexpr, COLUMNS: constexpr,
) -> tl.tuple:  # fmt: skip
    """Float32 rows as `open_state` would return them. It writes them too, if it `stores`."""
    scale = tl.full(row.shape, 1.0, tl.float32)
    if scales is None:
        state = exact.to(tile.dtype.element_ty)
    else:
        state, stored_scales = quantize_state(exact, tile.dtype.element_ty)
        scale = dequantize(scale, stored_scales)
    if stores:
        tl.store(tile + (row * COLUMNS + column), state, (row < ROWS) & (column < COLUMNS))
        if scales is not None:
            tl.store(scales + row, stored_scales, row < ROWS)
    return state, scale
