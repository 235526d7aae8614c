"""Hopper's two scans: on the card if there is one, and else their source in emulation."""

import shutil
import struct
from functools import cache

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.cuda import scans
from stateline.kernels.interface.recurrent import (
    DeltaNetInputs,
    DeltaNetLayer,
    DeltaNetMemory,
    DeltaNetWeights,
    OutputNorm,
)
from stateline.kernels.triton import delta_net
from stateline.kernels.triton.common import is_hopper
from stateline.layers.recurrent import CausalConv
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


def emulated_map(address, shape, strides, box):
    return struct.pack("3q24xq72x", address, *shape, *strides)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """Run the kernels here, and fail if a portable one runs in their place."""
    if DEVICE.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(scans, "on_hopper", lambda device: True)
        monkeypatch.setattr(scans, "_kernel", emulated)
        monkeypatch.setattr(scans, "_tensor_map", emulated_map)
    elif not is_hopper():
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("stateline.kernels.triton.mamba2.scan", None)
    monkeypatch.setattr(delta_net, "_FEWEST_BLOCKS_TO_CONVOLVE", 1)


class DeltaNet:
    """Random inputs for a schedule, and the results that float64 gives."""

    def __init__(self, shape, dtype, state_dtype, schedule, edit=None, taps=4):
        torch.manual_seed(0)
        heads, specs, channels = shape[2], specs_of(shape), 128 * sum(shape[:3])
        window = CausalConv("conv", channels, taps, bias=False).window
        self.harness = harness = Harness("triton", [window, *specs], dtype, state_dtype, schedule)
        self.window = harness.arena.tiles[window]
        self.memory = DeltaNetMemory(*(harness.arena.tiles[spec] for spec in specs))
        self.weights = DeltaNetWeights(randn(heads) - 1, randn(heads) - 3)
        self.taps = (randn(taps, channels) / 2).to(dtype)
        self.norm = (1 + randn(heads * 128) / 4).to(dtype)
        self.widths = [channels, heads * 128, heads, heads]
        self.projected = harness.inputs(sum(self.widths) + -2 * heads % 8, dtype=dtype)
        qkv, gate, beta, dt = self.split(self.projected)

        def as_inputs(qkv):
            return DeltaNetInputs(*qkv.unflatten(2, (-1, 128)).split(shape[:3], 2), beta, dt)

        if edit:
            edit(as_inputs(qkv))
        y, self.states = recurrence(as_inputs(self.convolve(qkv)), self.weights)
        normed = F.rms_norm(y, (128,), eps=EPS).flatten(2)
        self.expected = normed * self.norm * F.silu(gate.double())

    def convolve(self, qkv):
        taps = len(self.taps)
        windows = F.pad(qkv.double(), (0, 0, taps - 1, 0)).unfold(1, taps, 1)
        return F.silu((windows * self.taps.T).sum(-1)).to(qkv.dtype)

    def split(self, projected):
        return projected[..., : sum(self.widths)].split(self.widths, -1)

    def run(self, step, at):
        qkv, gate, beta, dt = self.split(self.projected[at])
        norm = OutputNorm(gate, self.norm, EPS, "silu")
        layer = DeltaNetLayer(self.taps, self.window, self.weights, self.memory, norm)
        return delta_net.scan_delta_net_layer(qkv, beta, dt, layer, step)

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


@pytest.mark.parametrize("start", [61, 62, 64])
def test_the_first_inner_chunk_has_its_history_in_the_span(start):
    """The span also ends on a chunk's boundary, whose last keys go into the ring."""
    DeltaNet(ONE_HEAD, FP16, FP16, [(start,), (256 - start,), (1,)]).check()


def test_heads_convolve_their_own_channels():
    DeltaNet((2, 2, 4, 128, 128), BF16, FP16, [(130,)]).check()


def test_a_convolution_that_the_scan_does_not_apply(monkeypatch):
    DeltaNet(ONE_HEAD, FP16, FP16, [(130,)], taps=3).check()
    monkeypatch.setattr(delta_net, "_FEWEST_BLOCKS_TO_CONVOLVE", 2)
    DeltaNet(ONE_HEAD, FP16, FP16, [(130,)]).check()


@pytest.mark.parametrize("state_dtype", [FP16, BF16, torch.float32, torch.int8])
def test_each_format_of_state(state_dtype):
    DeltaNet(ONE_HEAD, FP16, state_dtype, EVERY_FOLD).check()
    test_mamba2.check_scan("triton", ONE_GROUP, FP16, state_dtype, spread=4, schedule=EVERY_FOLD)


def test_like_keys_zero_keys_and_a_decay_that_wipes_the_state(monkeypatch):
    """There is no convolution here, so that the keys stay as they are made."""
    monkeypatch.setattr(delta_net, "causal_conv", lambda qkv, *_, **__: qkv)
    monkeypatch.setattr(DeltaNet, "convolve", lambda self, qkv: qkv)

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

    DeltaNet(ONE_HEAD, FP16, FP16, [(5, 11, 5), (9, 9, 9), (3, 120, 121)], spoil).check(rows=[1])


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
