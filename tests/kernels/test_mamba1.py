"""The selective scan and its ring, against token-by-token float64."""

import pytest
import torch
from torch.nn import functional as F

from stateline.cache.layout import lay_out
from stateline.kernels.interface.recurrent import Mamba1Memory, Mamba1Weights
from stateline.kernels.step import FOLD
from stateline.layers.mamba1 import Mamba1Config, Mamba1Mixer
from tests.kernels.harness import (
    DRAFTED,
    DTYPES,
    EVERY_FOLD,
    FORMS,
    PADDED,
    SCHEDULE,
    WIDE_DTYPES,
    Harness,
    assert_close,
    magnitudes,
    randn,
)

SMALL, FALCON = (128, 16), (8192, 16)  # channels, state size
MANY_ROWS = [tuple(2 + row % 9 for row in range(70)), *[(1,) * 70] * 9]
# The cases of SCHEDULE without its longest spans: the interpreter takes its time over each token.
SHORT = [(1, 15, 5), (6, 1, 2), (1, 1, 1), (2, 0, 1), (1, 7, 3)]


def specs_of(shape):
    return Mamba1Mixer("mixer", Mamba1Config(16, *shape, dt_rank=4, conv_size=4)).memory


def random_weights(channels, state_size):
    a = -(randn(channels, state_size) - 1).exp()
    return Mamba1Weights(a, randn(channels) - 3, randn(channels) / 4)


def recurrence(inputs, weights):
    """The outputs, and the state after each number of tokens that a fold may end at."""
    x, dt, b, c, gate = (tensor.double() for tensor in inputs)
    dt = F.softplus(dt + weights.dt_bias)[..., None]
    state, outputs, states = 0, [], {}
    for t in range(x.shape[1]):
        added = dt[:, t] * x[:, t, :, None] * b[:, t, None]
        state = state * torch.exp(weights.a * dt[:, t]) + added
        outputs.append((state * c[:, t, None]).sum(-1) + weights.skip * x[:, t])
        if (t + 1) % FOLD == 0 or t < 48:  # after drafts, anywhere
            states[t + 1] = state
    return torch.stack(outputs, dim=1) * F.silu(gate), states


def check_scan(form, shape, dtype, state_dtype=None, schedule=SHORT, first_page=0, spread=0):
    torch.manual_seed(0)
    (channels, state_size), specs = shape, specs_of(shape)
    harness = Harness(form, specs, dtype, state_dtype, schedule, first_page)
    memory = Mamba1Memory(*(harness.arena.tiles[spec] for spec in specs))
    weights, widths = random_weights(*shape), (channels, channels, state_size, state_size, channels)
    inputs = harness.inputs(sum(widths), dtype=dtype)
    expected, states = recurrence(inputs.split(widths, dim=2), weights)
    gain = magnitudes(channels, spread=spread)  # the scan is linear in x
    inputs[..., :channels] *= gain

    for sizes in schedule:
        step, at = harness.step(sizes)
        y = harness.kernels.mamba1_scan(*inputs[at].split(widths, dim=1), weights, memory, step)
        harness.assert_close(y / gain, expected[at], harness.coarsest)
    stored = harness.stored(memory.state)
    stored /= gain.view(*stored.shape[1:3], 1)
    for row, folded in harness.folded():
        assert_close(stored[row], states[folded][row].view_as(stored[row]), harness.coarsest)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_scan_follows_the_recurrence(form, dtype):
    check_scan(form, SMALL, dtype, schedule=SCHEDULE if form == "torch" else SHORT)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("form", FORMS)
def test_drafts_are_taken_back(form, dtype):
    check_scan(form, SMALL, dtype, schedule=DRAFTED)


@pytest.mark.parametrize("form", FORMS)
def test_scan_with_odd_sizes_and_a_wider_state(form):
    check_scan(form, (96, 10), torch.float16, torch.float32, schedule=[(7,), (1,), (1,), (9,)])


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_a_float16_state_holds_rows_far_outside_float16s_range(form, dtype):
    check_scan(form, SMALL, dtype, torch.float16, spread=40, schedule=EVERY_FOLD)


@pytest.mark.parametrize("form", FORMS)
def test_pages_past_two_to_the_31_elements(form):
    """On the CPU the pages below are never touched, so they cost no memory."""
    layout = lay_out(specs_of(SMALL), {"model": 2, "state": 2, "float32": 4, "int32": 4})
    first_page = 2**32 // layout.page_bytes + 1
    check_scan(form, SMALL, torch.float16, schedule=[(9,), (1,), (2,)], first_page=first_page)


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("schedule", [SCHEDULE, MANY_ROWS], ids=["few", "many"])
def test_scan_at_the_published_shape(schedule, state_dtype):
    check_scan("triton", FALCON, torch.bfloat16, state_dtype, schedule)


@pytest.mark.parametrize(("sizes", "padded"), PADDED)
def test_padding_changes_no_live_state(sizes, padded):
    specs = specs_of(SMALL)
    harness = Harness("triton", specs, torch.float32, schedule=[(8,) * 5])
    arena = harness.arena
    arena.bytes.view(torch.float32).normal_()
    harness.progress.lengths.fill_(8)
    before = arena.bytes.clone()

    step, _ = harness.step(sizes, padded)
    inputs = (randn(4, width) for width in (128, 128, 16, 16, 128))
    memory = Mamba1Memory(*(arena.tiles[spec] for spec in specs))
    harness.kernels.mamba1_scan(*inputs, random_weights(*SMALL), memory, step)

    changed = (arena.bytes != before).any(dim=1)[arena.state_table].any(dim=1)
    assert changed.tolist() == [False, True, True, True, False]
