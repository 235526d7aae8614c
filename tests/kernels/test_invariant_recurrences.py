"""The batch-invariant recurrent kernels give the same bits on any schedule, and the right ones.

Every row of a batch gets the same sequence, cut into steps in a way of its own.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional as F

from stateline.cache.specs import KVSpec
from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.interface.recurrent import (
    DeltaNetInputs,
    DeltaNetMemory,
    DeltaNetWeights,
    Mamba1Memory,
    Mamba2Memory,
    Mamba2Weights,
)
from stateline.kernels.step import SCAN_BLOCK
from stateline.layers.delta_net import DeltaNetConfig, DeltaRule
from stateline.layers.mamba1 import Mamba1Config, Mamba1Mixer
from stateline.layers.recurrent import CausalConv
from stateline.worker.startup.device import make_kernels
from tests.kernels import test_delta_net, test_mamba1, test_mamba2
from tests.kernels.harness import DEVICE, DRAFTS, PADDED, Drafted, Harness, assert_close, randn

F32, F16, BF16, INT8 = torch.float32, torch.float16, torch.bfloat16, torch.int8
ON_CPU = pytest.mark.skipif(DEVICE.type != "cpu", reason="the C++ backend needs tensors on the CPU")
CPP = pytest.param("cpp", marks=ON_CPU)


class Layer(NamedTuple):
    specs: tuple
    shapes: list  # of a token's inputs
    run: Callable  # (kernels, inputs, tiles, step)
    oracle: Callable  # from inputs [1, position, ...] to outputs, and the states by position


def invariant_specs(module):
    module.make_batch_invariant()
    return module.memory


def mamba2(heads, head_size, state_size, groups, limits=(0.0, float("inf"))):
    weights = Mamba2Weights(randn(heads) - 1, randn(heads) - 3, randn(heads) / 4, limits)
    return Layer(
        invariant_specs(test_mamba2.mixer_of((heads, head_size, state_size, groups))),
        [(heads, head_size), (groups, state_size), (groups, state_size), (heads,)],
        lambda kernels, inputs, tiles, step: kernels.mamba2_scan(
            *inputs, weights, Mamba2Memory(*tiles), step
        ),
        lambda inputs: test_mamba2.recurrence(*inputs, weights),
    )


def mamba1(channels, state_size):
    weights = test_mamba1.random_weights(channels, state_size)
    return Layer(
        invariant_specs(Mamba1Mixer("mixer", Mamba1Config(16, channels, state_size, 4, 4))),
        [(channels,), (channels,), (state_size,), (state_size,), (channels,)],
        lambda kernels, inputs, tiles, step: kernels.mamba1_scan(
            *inputs, weights, Mamba1Memory(*tiles), step
        ),
        lambda inputs: test_mamba1.recurrence(inputs, weights),
    )


def delta_net(query_heads, key_heads, value_heads, keys, values, by_channel=False, max_beta=1):
    heads = max(query_heads, key_heads, value_heads)
    config = DeltaNetConfig(16, heads, key_heads, keys, values, 1e-6, decay_by_channel=by_channel)
    decays = (heads, keys) if by_channel else (heads,)
    a_log = randn(*decays).flatten() - 1 if value_heads == heads else None
    weights = DeltaNetWeights(a_log, randn(*decays).flatten() - 3, max_beta)
    return Layer(
        invariant_specs(DeltaRule(config, "dt_bias")),
        [(query_heads, keys), (key_heads, keys), (value_heads, values), (heads,), decays],
        lambda kernels, inputs, tiles, step: kernels.delta_net_scan(
            DeltaNetInputs(*inputs), weights, DeltaNetMemory(*tiles), step
        ),
        lambda inputs: test_delta_net.recurrence(DeltaNetInputs(*inputs), weights),
    )


def convolution(channels, size, dtype, biased=False, gated=False):
    taps, bias = randn(size, channels, dtype=dtype), randn(channels, dtype=dtype) * biased

    def run(kernels, inputs, tiles, step):
        gates = ConvGates(*inputs[1:]) if gated else None
        return kernels.causal_conv(inputs[0], taps, bias if biased else None, *tiles, step, gates)

    def oracle(inputs):
        x, before, after = (each.double() for each in inputs)
        padded = F.pad(x * before if gated else x, (0, 0, size - 1, 0))
        total = (padded.unfold(1, size, 1) * taps.T).sum(-1) + bias
        return total * after if gated else F.silu(total), {}

    return Layer(CausalConv("conv", channels, size, biased).memory, [(channels,)] * 3, run, oracle)


def random_schedule(rows, steps, longest, rng):
    def step():
        if rng.random() < 0.35:
            sizes = [rng.randint(1, DRAFTS + 1) for _ in range(rows)]
            return Drafted(*((size, rng.choice([size, rng.randint(1, size)])) for size in sizes))
        sizes = [rng.choice([0, 1, 1, 2, rng.randint(1, longest)]) for _ in range(rows)]
        return (sizes[0] or 1, *sizes[1:])

    return [step() for _ in range(steps)]


# A block ends among drafts that stay, among some that are taken back, and with a step. A full one
# waits in the ring for each kind of step, and one step with drafts touches three blocks.
EDGES = [
    (15, 15),
    Drafted((9, 9), (9, 1)),
    Drafted((9, 8), (1, 1)),
    (1, 15),
    (0, 3),
]
ONE_EDGE = [(15,), Drafted((3, 1)), (1,), (2,)]


def check(form, build, dtype, state_dtype=None, schedule=EDGES, edit=None, others=()):
    """Run the sequence as one prompt, and then on the schedule."""
    torch.manual_seed(0)
    layer, length = build(), max(map(sum, zip(*schedule, strict=True)))
    inputs = [randn(1, length + DRAFTS, *shape, dtype=dtype) for shape in layer.shapes]
    if edit:
        edit(inputs)
    expected, expected_states = layer.oracle(inputs)
    outputs, states = None, {}
    for steps in ([(length,)], schedule):
        specs = [*layer.specs, *others]
        harness = Harness(form, specs, dtype, state_dtype, steps, batch_invariant=True)
        tiles = [harness.arena.tiles[spec] for spec in layer.specs]
        for sizes in steps:
            step, (rows, positions) = harness.step(sizes)
            kept = positions < harness.progress.lengths[rows]
            # A draft that is taken back was another token.
            given = [each[0, positions.where(kept, 0)] for each in inputs]
            y = layer.run(harness.kernels, given, tiles, step)
            if outputs is None:
                outputs = y
                assert_close(y, expected[0, :length], harness.coarsest)
            differ = (y[kept] != outputs[positions[kept]]).flatten(1).any(1)
            assert not positions[kept][differ].tolist(), sizes
            if expected_states:
                check_states(harness, tiles[0], states, expected_states)


def check_states(harness, tiles, seen, expected):
    folded = harness.stored(harness.arena.folded)[:, 0, 0].int().tolist()
    for state, position in zip(harness.stored(tiles), folded, strict=True):
        if position > 0:
            assert position % SCAN_BLOCK == 0
            assert torch.equal(state, seen.setdefault(position, state))
            assert_close(state, expected[position][0].view_as(state), harness.coarsest)


SMALL = {
    "mamba2": partial(mamba2, 2, 24, 10, 1, limits=(0.02, 0.08)),
    "mamba1": partial(mamba1, 32, 10),
    "delta_net": partial(delta_net, 2, 1, 1, 24, 20, max_beta=2),
    "kimi": partial(delta_net, 1, 1, 2, 24, 16, by_channel=True),
}
GROUPED = {
    "mamba2": partial(mamba2, 4, 80, 16, 2),
    "mamba1": partial(mamba1, 96, 16),
    "delta_net": partial(delta_net, 2, 2, 4, 16, 72),
    "kimi": partial(delta_net, 2, 2, 2, 72, 24, by_channel=True),
}
PUBLISHED = {name: partial(mamba2, *shape) for name, shape in test_mamba2.PUBLISHED.items()} | {
    "falcon-mamba": partial(mamba1, *test_mamba1.FALCON),
    "qwen": partial(delta_net, *test_delta_net.QWEN),
    "minimind": partial(delta_net, *test_delta_net.MINIMIND),
    "olmo": partial(delta_net, *test_delta_net.OLMO, max_beta=2),
    "kimi": partial(delta_net, *test_delta_net.KIMI, by_channel=True),
}


def formats(layers, *dtypes):
    """Mamba-1 has no int8 state."""
    return [
        pytest.param(build, dtype, state, id=f"{name}-{dtype}-{state}".replace("torch.", ""))
        for name, build in layers.items()
        for dtype, state in dtypes
        if state != INT8 or build.func is not mamba1
    ]


@ON_CPU
@pytest.mark.parametrize(
    ("build", "dtype", "state_dtype"),
    formats(GROUPED, (F32, F32), (BF16, BF16), (BF16, F16), (F16, INT8)),
)
def test_any_schedule_gives_the_same_bits_on_the_cpu(build, dtype, state_dtype):
    schedule = random_schedule(2, 8, 40, random.Random(0))
    check("cpp", build, dtype, state_dtype, EDGES + schedule)


@pytest.mark.parametrize(("build", "dtype", "state_dtype"), formats(SMALL, (F32, F16)))
def test_a_blocks_edge_gives_the_same_bits_in_triton(build, dtype, state_dtype):
    check("triton", build, dtype, state_dtype, ONE_EDGE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "dtype", "state_dtype"), formats(GROUPED, (F32, F32), (F16, F16), (F16, INT8))
)
def test_any_schedule_gives_the_same_bits_in_triton(build, dtype, state_dtype):
    check("triton", build, dtype, state_dtype, EDGES + random_schedule(2, 3, 40, random.Random(4)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "dtype", "state_dtype"),
    formats(PUBLISHED, (F32, F32), (F16, F16), *((BF16, of) for of in (F16, BF16, F32, INT8))),
)
def test_any_schedule_gives_the_same_bits_at_published_shapes(build, dtype, state_dtype):
    """An attention layer makes the pages large, which lets a program take many heads."""
    for schedule in (EDGES, random_schedule(40, 12, 90, random.Random(0))):
        check("triton", build, dtype, state_dtype, schedule, others=[KVSpec(70, 128)])


@pytest.mark.slow
def test_a_program_with_many_heads_that_lie_in_two_pages(monkeypatch):
    monkeypatch.setattr("stateline.kernels.triton.mamba2._PROGRAMS_TO_FILL_A_GPU", 4)
    check("triton", partial(mamba2, 16, 16, 16, 2), F32, F16, others=[KVSpec(1, 40)])


def extreme_mamba2(inputs):
    inputs[3][:, 5::9, 0] = 6e4
    inputs[1][:, 5::9] *= 2**-14


def extreme_delta_net(inputs):
    _, key, _, beta, dt = inputs
    key.add_(key[:, :1].clone())
    key[:, 3::7] = 0
    beta.add_(2)
    dt.flatten(2)[:, 5::9, 1::4] = 6e4
    dt.flatten(2)[:, :20, 2::4] += 25


@pytest.mark.parametrize("name", ["mamba2", "delta_net", "kimi"])
@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", [CPP, pytest.param("triton", marks=pytest.mark.slow)])
def test_decays_that_wipe_the_state_and_keys_that_are_zero_or_alike(form, dtype, name):
    edit = extreme_mamba2 if name == "mamba2" else extreme_delta_net
    check(form, GROUPED[name], dtype, edit=edit)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("sizes", "padded"), PADDED)
def test_padding_changes_no_live_state(sizes, padded, name):
    layer = SMALL[name]()
    harness = Harness("triton", layer.specs, F32, schedule=[(8,) * 5], batch_invariant=True)
    arena = harness.arena
    arena.bytes.view(F32).normal_()
    harness.progress.lengths.fill_(8)
    before = arena.bytes.clone()

    step, _ = harness.step(sizes, padded)
    inputs = [randn(4, *shape) for shape in layer.shapes]
    layer.run(harness.kernels, inputs, [arena.tiles[spec] for spec in layer.specs], step)

    changed = (arena.bytes != before).any(dim=1)[arena.state_table].any(dim=1)
    assert changed.tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", [CPP, "triton"])
def test_a_convolution_gives_the_same_bits(form, dtype, gated):
    schedule = random_schedule(8, 30, 90, random.Random(0)) if DEVICE.type == "cuda" else EDGES
    build = partial(convolution, 504, 4 - gated, dtype, biased=gated, gated=gated)
    check(form, build, dtype, schedule=schedule)


@pytest.mark.parametrize(("activation", "norm_before_gate"), [("silu", False), ("sigmoid", True)])
@pytest.mark.parametrize("form", [CPP, pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_gated_norm_gives_a_token_the_same_bits_alone(form, activation, norm_before_gate):
    torch.manual_seed(0)
    x, gate, weight = randn(9, 78), randn(9, 78), randn(78)
    options = weight, 2, 1e-5, norm_before_gate, None, activation
    kernels = make_kernels(form, batch_invariant=True)
    together = kernels.gated_rms_norm(x, gate, *options)
    assert_close(together, make_kernels("torch").gated_rms_norm(x, gate, *options).double(), F32)
    for token, row in enumerate(together):
        alone = kernels.gated_rms_norm(x[token, None].clone(), gate[token, None].clone(), *options)
        assert torch.equal(alone[0], row)
