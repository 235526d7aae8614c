"""The scan, the ring's decode step and the convolution, against token-by-token float64."""

import math

import pytest
import torch
from torch.nn import functional as F

from stateline.cache.layout import lay_out
from stateline.cache.specs import KVSpec
from stateline.kernels.interface.recurrent import Mamba2Memory, Mamba2Weights
from stateline.layers.mamba2 import Mamba2Config, Mamba2Mixer
from tests.kernels.harness import (
    DEVICE,
    DRAFTED,
    DTYPES,
    EVERY_FOLD,
    FORMS_WITH_CPP,
    PADDED,
    SCHEDULE,
    WIDE_DTYPES,
    Harness,
    assert_close,
    kernels_of,
    magnitudes,
    randn,
)

SMALL = (4, 16, 16, 2)  # heads, head size, state size, groups
PUBLISHED = {
    "codestral": (128, 64, 128, 8),
    "bamba": (128, 64, 128, 1),
    "nemotron-nano-12b": (32, 80, 128, 2),  # these two have fewer groups, to spare the oracle
    "nemotron-h-47b": (32, 64, 256, 1),
}
MANY_ROWS = [tuple(2 + row % 9 for row in range(70)), *[(1,) * 70] * 9]


def mixer_of(shape, conv_size=4):
    return Mamba2Mixer("mixer", Mamba2Config(16, *shape, conv_size=conv_size, eps=1e-5))


def recurrence(x, b, c, dt, weights):
    """The outputs, and the state after each number of tokens that a fold may end at."""
    x, b, c, dt = (tensor.double() for tensor in (x, b, c, dt))
    neighbours = x.shape[2] // b.shape[2]
    dt = F.softplus(dt + weights.dt_bias).clamp(*weights.dt_limits)[..., None, None]
    state, outputs, states = 0, [], {}
    for t in range(x.shape[1]):
        b_t, c_t = (v[:, t].repeat_interleave(neighbours, dim=1)[:, :, None] for v in (b, c))
        decay = torch.exp(-weights.a_log.double().exp()[:, None, None] * dt[:, t])
        state = state * decay + dt[:, t] * x[:, t, :, :, None] * b_t
        outputs.append((state * c_t).sum(-1) + weights.skip[:, None] * x[:, t])
        if (t + 1) % 8 == 0 or t < 48:  # after drafts, anywhere
            states[t + 1] = state
    return torch.stack(outputs, dim=1), states


def check_scan(
    form, shape, dtype, state_dtype=None, limits=(0.0, math.inf), others=(), spread=0, **options
):
    torch.manual_seed(0)
    heads, head_size, state_size, groups = shape
    mixer = mixer_of(shape)
    harness = Harness(form, [*mixer.memory, *others], dtype, state_dtype, **options)
    memory = Mamba2Memory(*(harness.arena.tiles[spec] for spec in mixer.memory))
    weights = Mamba2Weights(randn(heads) - 1, randn(heads) - 3, randn(heads) / 4, limits)
    x, dt = harness.inputs(heads, head_size, dtype=dtype), harness.inputs(heads, dtype=dtype)
    b, c = (harness.inputs(groups, state_size, dtype=dtype) for _ in range(2))
    expected, states = recurrence(x, b, c, dt, weights)
    gain = magnitudes(heads, head_size, spread=spread)  # the scan is linear in x
    x *= gain

    for sizes in harness.schedule:
        step, at = harness.step(sizes)
        y = harness.kernels.mamba2_scan(x[at], b[at], c[at], dt[at], weights, memory, step)
        harness.assert_close(y / gain, expected[at], harness.coarsest)
    stored = harness.stored(memory.state) / gain[..., None]
    for row, folded in harness.folded():
        assert_close(stored[row], states[folded][row], harness.coarsest)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_scan_follows_the_recurrence(form, dtype):
    check_scan(form, SMALL, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_drafts_are_taken_back(form, dtype):
    check_scan(form, SMALL, dtype, schedule=DRAFTED)


@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_scan_with_odd_sizes_limits_and_a_wider_state(form):
    check_scan(form, (3, 24, 10, 1), torch.float16, torch.float32, limits=(0.02, 0.08))


def test_a_float32_scan_splits_a_head_between_programs():
    check_scan("triton", (1, 24, 16, 1), torch.float32, torch.float16, schedule=[(11,), (9,)])


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_a_float16_state_holds_rows_far_outside_float16s_range(form, dtype):
    check_scan(form, SMALL, dtype, torch.float16, spread=40, schedule=EVERY_FOLD)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_an_int8_state_holds_rows_of_any_size(form, dtype):
    spread = 4 if dtype == torch.float16 else 40
    check_scan(form, SMALL, dtype, torch.int8, spread=spread, schedule=EVERY_FOLD)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_decoding_reads_an_int8_state_to_16_bits(dtype):
    """The query is cut into int8 parts. PyTorch, on the same stored state, reads it in float32."""
    torch.manual_seed(0)
    specs = mixer_of((2, 16, 64, 1)).memory
    harness = Harness("torch", specs, dtype, torch.int8, schedule=[(9,), (1,)])
    memory = Mamba2Memory(*(harness.arena.tiles[spec] for spec in specs))
    weights = Mamba2Weights(randn(2) - 4, randn(2), randn(2) * 0, (0.0, math.inf))
    inputs = [harness.inputs(*shape, dtype=dtype) for shape in ((2, 16), (1, 64), (1, 64), (2,))]
    for sizes in harness.schedule:
        step, at = harness.step(sizes)
        arguments = (*(each[at] for each in inputs), weights, memory, step)
        expected = harness.kernels.mamba2_scan(*arguments)
    assert_close(kernels_of("triton").mamba2_scan(*arguments), expected.double(), dtype)


@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_pages_past_two_to_the_31_elements(form):
    """On the CPU the pages below are never touched, so they cost no memory."""
    layout = lay_out(mixer_of(SMALL).memory, {"model": 2, "state": 2, "float32": 4, "int32": 4})
    first_page = 2**32 // layout.page_bytes + 1
    check_scan(
        form, SMALL, torch.float16, first_page=first_page, schedule=[(15,), (1,), (1,), (3,)]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize("schedule", [SCHEDULE, MANY_ROWS, DRAFTED], ids=["few", "many", "drafts"])
@pytest.mark.parametrize("shape", PUBLISHED.values(), ids=PUBLISHED)
def test_scan_at_published_shapes(shape, schedule, state_dtype):
    """An attention layer makes the pages large, which lets a program take many heads."""
    others = [KVSpec(heads=70, head_size=128)]
    check_scan("triton", shape, torch.bfloat16, state_dtype, others=others, schedule=schedule)


def test_a_program_with_many_heads_that_lie_in_two_pages(monkeypatch):
    """Both decoding and verifying fold a state that has been folded before."""
    monkeypatch.setattr("stateline.kernels.triton.mamba2._PROGRAMS_TO_FILL_A_GPU", 1)
    schedule, others = EVERY_FOLD[:5], [KVSpec(heads=1, head_size=136)]
    shape, dtypes = (32, 16, 16, 2), (torch.float32, torch.float16)
    check_scan("triton", shape, *dtypes, others=others, spread=8, schedule=schedule)


@pytest.mark.parametrize(
    ("taps", "biased", "schedule"), [(4, True, SCHEDULE), (2, False, SCHEDULE), (4, True, DRAFTED)]
)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_convolution_sees_its_history(form, dtype, taps, biased, schedule):
    torch.manual_seed(0)
    window = mixer_of((5, 120, 16, 1), taps).conv.window
    channels = window.shape[1]
    harness = Harness(form, [window], dtype, schedule=schedule)
    x = harness.inputs(channels, dtype=dtype)
    weight, bias = randn(taps, channels, dtype=dtype), randn(channels, dtype=dtype) * biased
    padded = F.pad(x.double(), (0, 0, taps - 1, 0))
    expected = F.silu((padded.unfold(1, taps, 1) * weight.T).sum(-1) + bias)

    for sizes in harness.schedule:
        step, at = harness.step(sizes)
        tiles = harness.arena.tiles[window]
        y = harness.kernels.causal_conv(x[at], weight, bias if biased else None, tiles, step)
        harness.assert_close(y, expected[at], dtype)


@pytest.mark.parametrize(("sizes", "padded"), PADDED)
def test_padding_changes_no_live_state(sizes, padded):
    mixer = mixer_of(SMALL)
    harness = Harness(
        "triton", mixer.memory + mixer.conv.memory, torch.float32, schedule=[(8,) * 5]
    )
    arena = harness.arena
    arena.bytes.view(torch.float32).normal_()
    harness.progress.lengths.fill_(8)
    before = arena.bytes.clone()

    step, _ = harness.step(sizes, padded)
    channels = mixer.conv.window.shape[1]
    window = arena.tiles[mixer.conv.window]
    harness.kernels.causal_conv(randn(4, channels), randn(4, channels), None, window, step)
    harness.kernels.mamba2_scan(
        *(randn(4, *shape) for shape in ((4, 16), (2, 16), (2, 16), (4,))),
        Mamba2Weights(randn(4), randn(4), randn(4), (0.0, math.inf)),
        Mamba2Memory(*(arena.tiles[spec] for spec in mixer.memory)),
        step,
    )

    changed = (arena.bytes != before).any(dim=1)[arena.state_table].any(dim=1)
    assert changed.tolist() == [False, True, True, True, False]
    assert torch.equal(harness.progress.lengths, torch.tensor(sizes, device=DEVICE) + 8)
