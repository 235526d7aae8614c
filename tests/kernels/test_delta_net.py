"""The gated delta rule's scan and its ring's decode step, against token-by-token float64."""

import pytest
import torch
from torch.nn import functional as F

from stateline.cache.layout import lay_out
from stateline.kernels.interface.recurrent import (
    DeltaNetInputs,
    DeltaNetLayer,
    DeltaNetMemory,
    DeltaNetWeights,
    OutputNorm,
)
from stateline.layers.delta_net import DeltaNetConfig, DeltaRule
from stateline.layers.recurrent import CausalConv
from tests.kernels.harness import (
    DRAFTED,
    DTYPES,
    EVERY_FOLD,
    FORMS_WITH_CPP,
    PADDED,
    SCHEDULE,
    WIDE_DTYPES,
    Drafted,
    Harness,
    assert_close,
    magnitudes,
    randn,
)

SMALL = (2, 2, 4, 16, 16)  # query heads, key heads, value heads, key size, value size
QWEN, MINIMIND = (16, 16, 32, 128, 128), (8, 4, 4, 96, 96)
OLMO, KIMI = (30, 30, 30, 96, 192), (32, 32, 32, 128, 128)
FEW_HEADS = (2, 2, 2, 16, 16)
MANY_ROWS = [tuple(2 + row % 9 for row in range(40)), *[(1,) * 40] * 9]
ONE_ROW = [(15,), (1,), (1,), (3,)]
AROUND_A_FOLD = [(1, 0), (1, 1), (13, 6), (1, 1), (1, 1), (2, 1), (1, 1)]


def specs_of(shape, by_channel=False):
    sizes = (16, max(shape[:3]), shape[1], *shape[3:])
    config = DeltaNetConfig(*sizes, eps=1e-6, decay_by_channel=by_channel)
    return DeltaRule(config, "dt_bias").memory


def recurrence(inputs, weights):
    """The outputs, and the state after each number of tokens that a fold may end at."""
    heads = inputs.beta.shape[2]
    q, k, v = (x.double().repeat_interleave(heads // x.shape[2], dim=2) for x in inputs[:3])
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    rate = 1 if weights.a_log is None else weights.a_log.double().exp()
    decay = torch.exp(-rate * F.softplus(inputs.dt.flatten(2).double() + weights.dt_bias))
    decay = decay.unflatten(2, (heads, 1, -1))
    beta = inputs.beta.double().sigmoid() * weights.max_beta
    state, outputs, states = 0, [], {}
    for t in range(q.shape[1]):
        state = state * decay[:, t]
        error = v[:, t] - (state * k[:, t, :, None]).sum(-1)
        state = state + (beta[:, t, :, None] * error)[..., None] * k[:, t, :, None]
        outputs.append((state * q[:, t, :, None]).sum(-1) / q.shape[-1] ** 0.5)
        if (t + 1) % 8 == 0 or t < 48:  # after drafts, anywhere
            states[t + 1] = state
    return torch.stack(outputs, dim=1), states


def check_scan(
    form,
    shape,
    dtype,
    state_dtype=None,
    edit=None,
    spread=0,
    by_channel=False,
    max_beta=1,
    **options,
):
    torch.manual_seed(0)
    query_heads, key_heads, value_heads, key_size, value_size = shape
    heads, specs = max(shape[:3]), specs_of(shape, by_channel)
    harness = Harness(form, specs, dtype, state_dtype, **options)
    memory = DeltaNetMemory(*(harness.arena.tiles[spec] for spec in specs))
    # As in the models, a layer whose values are shared has no a_log.
    decays = (heads, key_size) if by_channel else (heads,)
    a_log = randn(*decays).flatten() - 1 if value_heads == heads else None
    weights = DeltaNetWeights(a_log, randn(*decays).flatten() - 3, max_beta)
    shapes = (query_heads, key_size), (key_heads, key_size), (value_heads, value_size)
    inputs = DeltaNetInputs(
        *(harness.inputs(*of, dtype=dtype) for of in (*shapes, (heads,), decays))
    )
    if edit:
        edit(inputs)
    expected, states = recurrence(inputs, weights)
    gain = magnitudes(value_size, spread=spread)  # the scan is linear in the values
    inputs.value.mul_(gain)

    for sizes in harness.schedule:
        step, at = harness.step(sizes)
        new = DeltaNetInputs(*(tensor[at] for tensor in inputs))
        y = harness.kernels.delta_net_scan(new, weights, memory, step)
        harness.assert_close(y / gain, expected[at], harness.coarsest)
    stored = harness.stored(memory.state) / gain[:, None]
    for row, folded in harness.folded():
        assert_close(stored[row], states[folded][row], harness.coarsest)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_scan_follows_the_recurrence(form, dtype):
    check_scan(form, SMALL, dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_drafts_are_taken_back(form, dtype):
    check_scan(form, SMALL, dtype, schedule=DRAFTED)


@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_scan_with_odd_sizes_shared_values_and_a_wider_state(form):
    schedule = [(1, 70), (14, 1), (1, 1), (1, 1), (2, 1)]
    check_scan(form, (2, 1, 1, 24, 72), torch.float16, torch.float32, schedule=schedule)


@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_like_keys_written_at_full_strength(form):
    """One token repeated: the chunk's system is dense, and a power series for it overflows."""

    def repeat_a_key(inputs):
        inputs.key.add_(4 * inputs.key[:, :1].clone())
        inputs.query.copy_(inputs.key)
        inputs.beta.add_(5)

    check_scan(form, SMALL, torch.float32, edit=repeat_a_key, schedule=[(66,), (1,)])


@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_zero_keys_and_a_decay_that_wipes_the_state(form):
    def make_extreme(inputs):
        inputs.key[:, 3::4] = 0
        inputs.dt[:, 1::12, 0] = 400

    check_scan(form, SMALL, torch.float16, edit=make_extreme, schedule=ONE_ROW)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_reflections_by_like_keys(form, dtype):
    """Near a beta of 2 nothing damps an error, and each token flips what the last one wrote."""

    def repeat_a_key(inputs):
        inputs.key.add_(inputs.key[:, :1].clone())
        inputs.beta.add_(2)

    schedule = [(66,), Drafted((3, 2)), (1,)]
    check_scan(form, FEW_HEADS, dtype, edit=repeat_a_key, max_beta=2, schedule=schedule)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("schedule", [SCHEDULE, DRAFTED], ids=["plain", "drafts"])
@pytest.mark.parametrize("form", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_decay_for_each_channel(form, schedule, dtype):
    check_scan(form, (1, 1, 2, 72, 24), dtype, by_channel=True, schedule=schedule)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        (torch.float32, None),
        pytest.param(torch.float16, torch.int8, marks=pytest.mark.slow),
        pytest.param(torch.float16, None, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, torch.float16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_channels_that_decay_at_once_beside_those_that_last(form, dtype, state_dtype):
    """Over a chunk, these decays pass float32's range many times."""

    def make_extreme(inputs):
        inputs.dt[..., 0::4] += 40
        inputs.dt[:, 5::9, :, 1::4] = 6e4
        inputs.dt[:, :20, :, 2::4] += 25

    schedule = [(70,), (1,), (1,), (1,), Drafted((4, 3)), (5,)]
    check_scan(
        form, FEW_HEADS, dtype, state_dtype, make_extreme, by_channel=True, schedule=schedule
    )


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_a_float16_state_holds_rows_far_outside_float16s_range(form, dtype):
    check_scan(form, SMALL, dtype, torch.float16, spread=40, schedule=EVERY_FOLD)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_an_int8_state_holds_rows_of_any_size(form, dtype):
    spread = 4 if dtype == torch.float16 else 40
    check_scan(form, SMALL, dtype, torch.int8, spread=spread, schedule=EVERY_FOLD)


@pytest.mark.parametrize("form", FORMS_WITH_CPP)
def test_pages_past_two_to_the_31_elements(form):
    """On the CPU the pages below are never touched, so they cost no memory."""
    layout = lay_out(specs_of(SMALL), {"model": 2, "state": 2, "float32": 4, "int32": 4})
    first_page = 2**32 // layout.page_bytes + 1
    check_scan(form, SMALL, torch.float16, first_page=first_page, schedule=ONE_ROW)


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize("schedule", [SCHEDULE, MANY_ROWS, DRAFTED], ids=["few", "many", "drafts"])
@pytest.mark.parametrize(
    "shape", [QWEN, MINIMIND, OLMO, KIMI], ids=["qwen", "minimind", "olmo", "kimi"]
)
def test_scan_at_published_shapes(shape, schedule, state_dtype):
    options = {"by_channel": shape is KIMI, "max_beta": 2 if shape is OLMO else 1}
    check_scan("triton", shape, torch.bfloat16, state_dtype, schedule=schedule, **options)


@pytest.mark.parametrize(("sizes", "padded"), PADDED)
def test_padding_changes_no_live_state(sizes, padded):
    specs = specs_of(SMALL)
    harness = Harness("triton", specs, torch.float32, schedule=[(8,) * 5])
    arena = harness.arena
    arena.bytes.view(torch.float32).normal_()
    harness.progress.lengths.fill_(8)
    before = arena.bytes.clone()

    step, _ = harness.step(sizes, padded)
    harness.kernels.delta_net_scan(
        DeltaNetInputs(*(randn(4, *shape) for shape in ((2, 16), (2, 16), (4, 16), (4,), (4,)))),
        DeltaNetWeights(randn(4), randn(4)),
        DeltaNetMemory(*(arena.tiles[spec] for spec in specs)),
        step,
    )

    changed = (arena.bytes != before).any(dim=1)[arena.state_table].any(dim=1)
    assert changed.tolist() == [False, True, True, True, False]


def check_fused_layer(shape, dtype, state_dtype, schedule=AROUND_A_FOLD, padded=None):
    """Steps that only decode take the fused kernel, and share their memory with the others."""
    torch.manual_seed(0)
    _, key_heads, heads, key_size, value_size = shape
    widths = [key_heads * key_size] * 2 + [heads * value_size]
    window = CausalConv("conv", sum(widths), 4, bias=False).window
    specs = specs_of(shape)
    harness = Harness("triton", [window, *specs], dtype, state_dtype, schedule)
    kernels, tiles = harness.kernels, harness.arena.tiles
    weights = DeltaNetWeights(randn(heads) - 1, randn(heads) - 3, max_beta=2)
    taps, norm = randn(4, sum(widths), dtype=dtype), randn(widths[2], dtype=dtype)
    memory = DeltaNetMemory(*(tiles[spec] for spec in specs))
    shapes = (sum(widths),), (widths[2],), (heads,), (heads,)
    qkv, gate, beta, dt = (harness.inputs(*of, dtype=dtype) for of in shapes)

    def as_inputs(convolved, beta, dt):
        parts = zip(convolved.split(widths, -1), (key_size, key_size, value_size), strict=True)
        return DeltaNetInputs(*(part.unflatten(-1, (-1, size)) for part, size in parts), beta, dt)

    convolved = (F.pad(qkv.double(), (0, 0, 3, 0)).unfold(1, 4, 1) * taps.T).sum(-1)
    outputs, states = recurrence(as_inputs(F.silu(convolved).to(dtype), beta, dt), weights)
    expected = (
        F.rms_norm(outputs, (value_size,), eps=1e-6).flatten(2) * norm * F.silu(gate.double())
    )
    for sizes in schedule:
        step, at = harness.step(sizes, padded)
        if max(sizes) == 1:
            real, at = len(at[0]), tuple(F.pad(it, (0, len(step.positions) - len(it))) for it in at)
            output_norm = OutputNorm(gate[at], norm, 1e-6, "silu")
            layer = DeltaNetLayer(taps, tiles[window], weights, memory, output_norm)
            y = kernels.decode_delta_net_layer(qkv[at], beta[at], dt[at], layer, step)
            assert_close(y[:real], expected[at][:real], harness.coarsest)
        else:
            convolved = kernels.causal_conv(qkv[at], taps, None, tiles[window], step)
            kernels.delta_net_scan(as_inputs(convolved, beta[at], dt[at]), weights, memory, step)
    stored = harness.stored(memory.state)
    for row, folded in harness.folded():
        assert_close(stored[row], states[folded][row], harness.coarsest)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float32, torch.float32), (torch.float16, torch.int8)]
)
def test_the_fused_layer_follows_the_recurrence(dtype, state_dtype):
    check_fused_layer((1, 1, 2, 24, 20), dtype, state_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.float16, torch.int8])
def test_the_fused_layer_at_a_published_shape(state_dtype):
    schedule = [*AROUND_A_FOLD, *[(1, 1)] * 20]
    check_fused_layer(QWEN, torch.bfloat16, state_dtype, schedule)
