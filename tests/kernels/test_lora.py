"""LoRA's kernels, against float64 taken one token at a time."""

from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from stateline.kernels.interface.experts import ExpertWeights, Routing
from stateline.kernels.lora_batch import LoRA, LoRABatch, LoRAWeights, OutputRun
from stateline.kernels.triton import experts
from stateline.kernels.triton.experts_routing import Choices
from tests.kernels.harness import DEVICE, DTYPES, FORMS, assert_close, kernels_of, randn

IDLE_SLOT = 2  # its adapter leaves the matrix alone, and its memory is NaN


def make_lora(slots, inputs, outputs, dtype, rank=16, experts=1):
    """`outputs` are the sizes of the parts, which lie in reverse order."""
    ranks = [0, rank, 0, 8]
    a = randn(3, experts, len(outputs), rank, inputs, dtype=dtype) * inputs**-0.5
    b = randn(3, experts, sum(outputs), rank, dtype=dtype) * rank**-0.5
    a[2, :, :, 8:], b[2, ..., 8:] = 0, 0
    a[IDLE_SLOT - 1], b[IDLE_SLOT - 1] = torch.nan, torch.nan
    bounds = enumerate(pairwise(accumulate(outputs, initial=0)), 1)
    runs = tuple(OutputRun(len(outputs) - place, *ends) for place, ends in bounds)
    tables = (torch.tensor(it, dtype=torch.int32, device=DEVICE) for it in (ranks, runs))
    weights = LoRAWeights(a.flatten(2, 3), b, *tables, runs)
    return LoRA(weights, LoRABatch(slots, {}))


def random_slots(tokens):
    torch.manual_seed(0)
    return ((1 + torch.randperm(tokens, device=DEVICE)) % 4).int()


def update(lora, token, x, expert=0):
    weights, slot = lora.weights, int(lora.batch.slots[token % len(lora.batch.slots)])
    if not weights.ranks[slot]:
        return 0
    a, b = weights.a[slot - 1, expert].double(), weights.b[slot - 1, expert].double()
    low_rank = (a @ x.double()).split(b.shape[1])
    return torch.cat([b[first:end] @ low_rank[part] for part, first, end in weights.runs_cpu])


def with_updates(y, x, lora):
    return torch.stack([y[t].double() + update(lora, t, x[t]) for t in range(len(x))])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "rank"),
    [
        (7, 300, (20, 3, 9), 16),
        pytest.param(1, 4, (1,), 8, marks=pytest.mark.slow),
        pytest.param(70, 1100, (272, 32), 24, marks=pytest.mark.slow),
        pytest.param(5, 64, (40, 40), 136, marks=pytest.mark.slow),
        pytest.param(1100, 200, (300, 16), 16, marks=pytest.mark.slow),
        pytest.param(64, 14336, (4096,), 16, marks=pytest.mark.gpu),
        pytest.param(3000, 2048, (8192, 4096, 32, 32), 64, marks=pytest.mark.gpu),
    ],
)
def test_each_token_gets_its_own_adapter(form, dtype, tokens, inputs, outputs, rank):
    slots = random_slots(tokens)
    lora = make_lora(slots, inputs, outputs, dtype, rank)
    x, before = randn(tokens, 2 * inputs, dtype=dtype)[:, inputs:], randn(tokens, sum(outputs))
    y, left_alone = before.to(dtype, copy=True), (slots == 0) | (slots == IDLE_SLOT)
    kernels_of(form).add_lora(y, x, lora)
    assert_close(y, with_updates(before.to(dtype), x, lora), dtype)
    assert torch.equal(y[left_alone], before.to(dtype)[left_alone])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[2]])
@pytest.mark.parametrize("rank", [16, pytest.param(136, marks=pytest.mark.slow)])
def test_a_large_gemm_adds_to_the_adapters_result(form, dtype, rank):
    lora = make_lora(random_slots(513), 24, (40,), dtype, rank)
    x, weight = randn(513, 24, dtype=dtype), randn(40, 24, dtype=dtype) / 5
    expected = with_updates(x.double() @ weight.double().T, x, lora)
    assert_close(kernels_of(form).lora_linear(x, weight, lora), expected, dtype)


@pytest.mark.parametrize("form", FORMS)
def test_an_encoder_has_one_slot_for_any_number_of_tokens(form):
    lora = make_lora(random_slots(1), 24, (40,), torch.float32)
    for tokens in (2, 3):
        x, y = randn(tokens, 24), torch.ones(tokens, 40, device=DEVICE)
        expected = with_updates(y, x, lora)
        kernels_of(form).add_lora(y, x, lora)
        assert_close(y, expected, torch.float32)


@pytest.mark.parametrize("form", FORMS)
def test_a_nan_stays_with_its_token(form):
    lora = make_lora(torch.ones(4, dtype=torch.int32, device=DEVICE), 24, (40,), torch.float32)
    x, y = randn(4, 24), randn(4, 40)
    x[1] = torch.nan
    kernels_of(form).add_lora(y, x, lora)
    assert y.isfinite().all(1).tolist() == [True, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "gated"), [(1, True), (9, False), (40, True), (150, True)])
def test_each_expert_has_factors_of_its_own(form, dtype, tokens, gated):
    check_experts(form, dtype, tokens, gated, width=48, inner=24)


def test_adapting_one_of_the_experts_matrices_needs_no_kernel_of_its_own(monkeypatch):
    """The warm-up runs with no adapter and with one of every matrix, so any other would compile."""
    hidden = torch.zeros(1, 2).half()
    gemm, choices = mock.Mock(return_value=hidden), Choices(hidden, hidden, None, None)
    monkeypatch.setattr(experts, "hopper_grouped_gemm", gemm)
    monkeypatch.setattr(experts, "route", mock.Mock(return_value=choices))
    for name in ("add_grouped_lora", "activate", "sum_choices"):
        monkeypatch.setattr(experts, name, mock.Mock(return_value=hidden))
    monkeypatch.setattr(experts, "is_hopper", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    matrices = torch.empty(4, 256, 128).half(), torch.empty(4, 128, 128).half()

    def variants(up_lora, down_lora):
        gemm.reset_mock()
        weights = ExpertWeights(*matrices, "silu", None, 0, up_lora, down_lora)
        for tokens in (2**power for power in range(1, 12)):
            x, logits = torch.empty(tokens, 128).half(), torch.empty(tokens, 4)
            experts.run_experts(x, logits, Routing(2, renormalise=False), weights, None)
        return {call.args[-1] for call in gemm.call_args_list}

    lora = mock.sentinel.lora
    warm = variants(None, None) | variants(lora, lora)
    assert experts.CROWDED in {variant.pipeline for variant in warm}
    assert variants(lora, None) | variants(None, lora) <= warm


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [9, 150, 600])
def test_adapters_follow_hoppers_grouped_gemm(tokens):
    check_experts("triton", torch.bfloat16, tokens, gated=True, width=192, inner=128)


def check_experts(form, dtype, tokens, gated, width, inner):
    count, slots = 4, random_slots(tokens)
    up = randn(count, inner * (1 + gated), width, dtype=dtype) * width**-0.5
    down = randn(count, width, inner, dtype=dtype) * inner**-0.5
    up_lora = make_lora(slots, width, (inner,) * (1 + gated), dtype, experts=count)
    down_lora = make_lora(slots, inner, (width,), dtype, experts=count)
    x, logits = randn(tokens, width, dtype=dtype), randn(tokens, count)

    expected = torch.zeros(tokens, width, dtype=torch.float64, device=DEVICE)
    for token, own in enumerate(x.double()):
        for share, expert in zip(*logits[token].double().softmax(0).topk(2), strict=True):
            hidden = up[expert].double() @ own + update(up_lora, token, own, expert)
            hidden = F.silu(hidden[:inner]) * (hidden[inner:] if gated else 1)
            y = down[expert].double() @ hidden + update(down_lora, token, hidden, expert)
            expected[token] += share * y
    weights = ExpertWeights(up, down, "silu", None, 0, up_lora, down_lora)
    y = kernels_of(form).run_experts(x, logits, Routing(2, renormalise=False), weights, None)
    assert_close(y, expected, dtype)
