"""Runs kernels over an arena that starts as NaN, with its pages handed out in a random order."""

import pytest
import torch

from stateline.cache.layout import lay_out
from stateline.kernels import Arena, Progress
from stateline.kernels.attention_backends import VarlenAttention
from stateline.kernels.interface.drafts import DraftTokens
from stateline.kernels.state_format import arena_dtypes
from stateline.kernels.step import FOLD
from stateline.protocol.worker_messages import PrefillChunk, SchedulerOutput
from stateline.worker.input_batch import BatchShape, InputBatch
from stateline.worker.startup.device import make_kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FORMS = ("torch", "triton")
# For the operations that the C++ backend has its own form of. It needs tensors on the CPU.
FORMS_WITH_CPP = (*FORMS, "cpp") if DEVICE.type == "cpu" else FORMS
# The interpreter's bfloat16 dots are wrong.
DTYPES = (torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu))

WIDE_DTYPES = (torch.float32, DTYPES[2])  # those with more range than float16

# Each step gives every row's number of tokens. Between them they hold a one-token prompt, folds in
# decoding, scans from a full ring and from none, scans that reach no fold, and chunk boundaries.
SCHEDULE = [(1, 70, 5), (1, 1, 2), (6, 1, 1), (1, 1, 3), (58, 0, 1), (1, 55, 4), (2, 1, 1)]
# Steps of four tokens, padded as for a graph. The first and last rows are in neither.
PADDED = [
    ((0, 1, 1, 1, 0), BatchShape(4, 4)),
    ((0, 1, 2, 1, 0), BatchShape(4, 3, multi_token_spans=3, scan_chunks=4)),
]


class Drafted(tuple):
    """A step that verifies drafts. It holds the number of tokens that each row keeps."""

    def __new__(cls, *rows):
        drafted = super().__new__(cls, (kept for _, kept in rows))
        drafted.sizes = [size for size, _ in rows]
        return drafted


DRAFTS = 8
# The longest past that a ring can have, met by each kind of kernel; and drafts that are taken back.
DRAFTED = [
    (15, 7, 15),
    Drafted((9, 9), (9, 9), (9, 9)),
    (0, 1, 3),
    Drafted((9, 2), (3, 1), (1, 1)),
    Drafted((4, 4), (9, 7), (6, 5)),
    (1, 1, 1),
    (2, 9, 1),
]
# One row, whose state a scan, a decoding step, a step with drafts and a scan write in turn.
EVERY_FOLD = [(15,), (1,), (1,), Drafted((9, 9)), Drafted((2, 1)), (1,), (9,)]


def kernels_of(form, attention_backend=None):
    kernels = make_kernels(form)
    if attention_backend:
        kernels.attention = VarlenAttention(attention_backend, kernels.attention)
    return kernels


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def magnitudes(*shape, spread):
    """Powers of two, from 2**-spread to 2**spread. Multiplying by them rounds nothing."""
    return 2.0 ** torch.randint(-spread, spread + 1, shape, device=DEVICE)


def epsilon(dtype):
    """An int8 row's step is 1/127 of its largest value, which is about twice a usual one."""
    return 2**-6 if dtype == torch.int8 else torch.finfo(dtype).eps


def assert_close(actual, expected, dtype):
    """Within a few roundings of `dtype`, relative to each row's size. A NaN fails."""
    error = (actual.double() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert error.max() < max(2 * epsilon(dtype), 1e-5)


class Harness:
    def __init__(
        self,
        form,
        specs,
        dtype,
        state_dtype=None,
        schedule=SCHEDULE,
        first_page=0,
        encoded=0,
        fp8_kv=False,
        batch_invariant=False,
    ):
        self.kernels, self.schedule = make_kernels(form, batch_invariant), schedule
        self.lengths = [sum(sizes) for sizes in zip(*schedule, strict=True)]
        dtypes = arena_dtypes(dtype, state_dtype or dtype, fp8_kv)
        self.coarsest = max(dtype, dtypes["state"], key=epsilon)
        drafts = DRAFTS * any(isinstance(sizes, Drafted) for sizes in schedule)
        layout = lay_out(specs, {name: of.itemsize for name, of in dtypes.items()}, drafts)
        rows, longest = len(self.lengths), max(self.lengths) + drafts
        self.longest, self.real = longest, slice(None)
        pages = rows * (layout.state_pages + layout.kv_pages(longest) + layout.cross_pages(encoded))
        self.arena = Arena(layout, first_page + pages, rows, longest, dtypes, DEVICE, encoded)
        self.arena.bytes[first_page:] = 0xFF
        shuffled = first_page + torch.randperm(pages).view(rows, -1)
        tables = self.arena.state_table, self.arena.kv_table, self.arena.cross_table
        for table, part in zip(
            tables, shuffled.split([t.shape[1] for t in tables], 1), strict=True
        ):
            table[:] = part
        self.progress = Progress.of(self.arena)

    def step(self, sizes, padded=None):
        """The step, and the (row, position) of each of its tokens."""
        starts, self.real = self.progress.lengths.tolist(), slice(None)
        if isinstance(sizes, Drafted):
            return self._drafted_step(sizes, starts)
        chunks = [
            PrefillChunk(row, starts[row], [0] * n, False, [], 0)
            for row, n in enumerate(sizes)
            if n
        ]
        batch = InputBatch(SchedulerOutput(chunks=chunks))
        packed = batch.pack(padded)
        step = packed.step(torch.from_numpy(packed.array).to(DEVICE), self.kernels, self.arena)
        self.kernels.prepare_inputs(step, self.progress)
        places = [
            (chunk.row, chunk.start + offset)
            for chunk, _ in batch.chunks
            for offset in range(len(chunk.token_ids))
        ]
        return step, tuple(torch.tensor(places, device=DEVICE).unbind(1))

    def _drafted_step(self, kept, starts):
        rows, width = list(range(len(kept))), DRAFTS + 1
        packed = InputBatch(SchedulerOutput(decode_rows=rows, query_len=width)).pack()
        on_device = torch.from_numpy(packed.array.copy()).to(DEVICE)
        sizes, starts = (torch.tensor(each, device=DEVICE) for each in (kept.sizes, starts))
        packed.add_drafts(on_device, DraftTokens(sizes.new_zeros(len(rows), width), sizes - 1))
        step = packed.step(on_device, self.kernels, self.arena)
        self.kernels.prepare_inputs(step, self.progress)
        self.progress.lengths[:] = starts + torch.tensor(kept, device=DEVICE)
        offsets = torch.arange(width, device=DEVICE)
        self.real = (offsets < sizes[:, None]).flatten()
        owners = torch.tensor(rows, device=DEVICE).repeat_interleave(width)
        return step, (owners, (starts[:, None] + offsets).flatten())

    def assert_close(self, actual, expected, dtype):
        """For the last step's tokens, without its padding."""
        assert_close(actual[self.real], expected[self.real], dtype)

    def stored(self, tiles):
        """Every row's folded state, as [row, tile, *tile shape], with any scales applied."""
        pages = self.arena.state_table
        values = tiles.slots[tiles.index(pages)].double()
        if tiles.scales is None:
            return values
        scales = tiles.scales.slots[tiles.scales.index(pages)][:, 0, :, :, None].double()
        return values * (scales if tiles.slots.dtype == torch.int8 else 2 ** (scales - 127))

    def folded(self):
        """Each row, and the position that its state is folded to."""
        positions = self.stored(self.arena.folded)[:, 0, 0].int().tolist()
        assert all(end - at <= FOLD for end, at in zip(self.lengths, positions, strict=True))
        return enumerate(positions)

    def inputs(self, *shape, dtype):
        """Random [row, position, *shape]."""
        return randn(len(self.lengths), self.longest, *shape, dtype=dtype)
