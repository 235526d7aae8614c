"""Hopper's two scans: on the card if there is one, and else their source in emulation."""

import shutil
from functools import cache

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.cuda import scans
from stateline.kernels.interface.recurrent import (
    DeltaNetInputs,
    DeltaNetMemory,
    DeltaNetWeights,
    OutputNorm,
)
from stateline.kernels.triton import delta_net
from stateline.kernels.triton.common import is_hopper
from stateline.worker.input_batch import BatchShape
from tests.kernels import test_mamba2
from tests.kernels.emulation import EmulatedKernel
from tests.kernels.harness import (
    DEVICE,
    DRAFTED,
    EVERY_FOLD,
    SCHEDULE,
    Harness,
    assert_close,
    randn,
)
from tests.kernels.test_delta_net import MANY_ROWS, QWEN, recurrence, specs_of

BF16, FP16 = torch.bfloat16, torch.float16
ONE_HEAD, TWO_HEADS = (1, 1, 1, 128, 128), (1, 1, 2, 128, 128)
ONE_GROUP, TWO_GROUPS = (2, 64, 128, 1), (4, 64, 128, 2)
NEMOTRON = (64, 64, 128, 8)
LONG = [(700, 200, 1), (1, 1, 900), (217, 64, 1)]
EPS = 1e-3  # about the outputs' mean square, so that the norm doesn't hide their size
pytestmark = [pytest.mark.slow] if DEVICE.type == "cpu" else []


@cache
def emulated(variant, device):
    return EmulatedKernel(variant.name, variant.macros())


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """Run the kernels here, and fail if a portable one runs in their place."""
    if DEVICE.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(scans, "_on_hopper", lambda device: True)
        monkeypatch.setattr(scans, "_kernel", emulated)
    elif not is_hopper():
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("stateline.kernels.triton.mamba2.scan", None)


class DeltaNet:
    """Random inputs for a schedule, and the results that float64 gives."""

    def __init__(self, shape, dtype, state_dtype, schedule, edit=None):
        torch.manual_seed(0)
        heads, specs = shape[2], specs_of(shape)
        self.harness = harness = Harness("triton", specs, dtype, state_dtype, schedule)
        self.memory = DeltaNetMemory(*(harness.arena.tiles[spec] for spec in specs))
        self.weights = DeltaNetWeights(randn(heads) - 1, randn(heads) - 3)
        shapes = *((count, 128) for count in shape[:3]), (heads,), (heads,)
        self.inputs = DeltaNetInputs(*(harness.inputs(*of, dtype=dtype) for of in shapes))
        if edit:
            edit(self.inputs)
        self.gate = harness.inputs(heads * 128, dtype=dtype)
        self.norm = (1 + randn(heads * 128) / 4).to(dtype)
        y, self.states = recurrence(self.inputs, self.weights)
        normed = F.rms_norm(y, (128,), eps=EPS).flatten(2)
        self.expected = normed * self.norm * F.silu(self.gate.double())

    def run(self, step, at):
        inputs = DeltaNetInputs(*(tensor[at] for tensor in self.inputs))
        norm = OutputNorm(self.gate[at], self.norm, EPS, "silu")
        return delta_net.normed_delta_net_scan(inputs, self.weights, self.memory, norm, step)

    def check(self, rows=None):
        harness = self.harness
        rows = torch.tensor(rows or range(len(harness.lengths)), device=DEVICE)
        for sizes in harness.schedule:
            step, at = harness.step(sizes)
            y, checked = self.run(step, at)[harness.real], torch.isin(at[0], rows)[harness.real]
            assert_close(y[checked], self.expected[at][harness.real][checked], harness.coarsest)
        stored = harness.stored(self.memory.state)
        for row, folded in harness.folded():
            if row in rows:
                assert_close(stored[row], self.states[folded][row], harness.coarsest)


def test_spans_of_every_kind():
    DeltaNet(TWO_HEADS, FP16, FP16, SCHEDULE).check()
    test_mamba2.check_scan("triton", TWO_GROUPS, FP16)


def test_a_span_passes_through_every_stage_twice():
    schedule = [(37,), (540,)]
    DeltaNet(ONE_HEAD, BF16, FP16, schedule).check()
    test_mamba2.check_scan("triton", ONE_GROUP, BF16, FP16, schedule=schedule, spread=40)


@pytest.mark.parametrize("state_dtype", [FP16, BF16, torch.float32, torch.int8])
def test_each_format_of_state(state_dtype):
    DeltaNet(ONE_HEAD, FP16, state_dtype, EVERY_FOLD).check()
    test_mamba2.check_scan("triton", ONE_GROUP, FP16, state_dtype, spread=4, schedule=EVERY_FOLD)


def test_like_keys_zero_keys_and_a_decay_that_wipes_the_state():
    def make_extreme(inputs):
        inputs.key.add_(inputs.key[:, :1].clone())
        inputs.beta.add_(2)
        inputs.key[:, 23::24] = 0
        inputs.dt[:, 70::12] = 400

    DeltaNet(ONE_HEAD, BF16, FP16, [(100,)], make_extreme).check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
def test_a_neighbours_nan_stays_out_of_a_chunk():
    def spoil(inputs):
        for tensor in inputs:
            tensor[::2] = torch.nan

    DeltaNet(ONE_HEAD, FP16, FP16, [(5, 11, 5), (9, 9, 9)], spoil).check(rows=[1])


def test_padding_changes_no_live_state():
    layer = DeltaNet(ONE_HEAD, FP16, FP16, [(0, 1, 11, 0)])
    arena = layer.harness.arena
    before = arena.bytes.clone()
    step, at = layer.harness.step((0, 1, 11, 0), BatchShape(16, 2, 3, scan_chunks=4))
    layer.run(step, tuple(F.pad(each, (0, 4)) for each in at))
    changed = (arena.bytes != before).any(dim=1)[arena.state_table].any(dim=1)
    assert changed.tolist() == [False, True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "schedule", [SCHEDULE, MANY_ROWS, DRAFTED, LONG], ids=["few", "many", "drafts", "long"]
)
def test_published_shapes(schedule):
    DeltaNet(QWEN, BF16, FP16, schedule).check()
    test_mamba2.check_scan("triton", NEMOTRON, BF16, FP16, schedule=schedule)


@pytest.mark.gpu
def test_long_spans_are_repeatable():
    layer = DeltaNet(QWEN, BF16, FP16, [(400,) * 9])
    step, at = layer.harness.step((400,) * 9)
    first = layer.run(step, at)
    assert all(torch.equal(first, layer.run(step, at)) for _ in range(20))
