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
from tests.kernels import test_delta_net, test_mamba1, test_mamba2
from tests.kernels.harness import DEVICE, DRAFTS, Drafted, Harness, assert_close, randn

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


# Three blocks are full in a step's ring, at its end, and among drafts that stay or are taken back.
EDGES = [
    (16, 15),
    Drafted((1, 1), (9, 9)),
    (14, 1),
    Drafted((9, 1), (9, 8)),
    (1, 0),
    (0, 1),
]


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


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", [CPP, "triton"])
def test_a_convolution_gives_the_same_bits(form, dtype, gated):
    check(form, partial(convolution, 77, 4 - gated, dtype, gated, gated), dtype)
