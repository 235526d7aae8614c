"""Routing and the grouped GEMMs, against float64 taken one token at a time."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from benchmarks import experts as benchmark
from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.interface.experts import (
    AddAndNorm,
    ExpertsLayer,
    ExpertWeights,
    Routing,
    SharedExpert,
    SharedMatrices,
)
from stateline.kernels.triton.common import is_hopper
from stateline.kernels.triton.experts import plan_experts, prefetch_experts, run_experts
from stateline.kernels.triton.experts_routing import rank_experts, route
from tests.kernels.harness import DEVICE, DTYPES, FORMS, assert_close, kernels_of, randn


class Shape(NamedTuple):
    width: int
    inner: int
    count: int
    routing: Routing
    gated: bool = True
    shared: str | None = None  # "plain" or "gated"


SMALL = {
    "softmax": Shape(32, 48, 4, Routing(2, renormalise=False)),
    "shared-gate": Shape(144, 24, 18, Routing(3, renormalise=True), shared="gated"),
    "groups": Shape(40, 72, 15, Routing(4, True, "sigmoid", 2.5, 3, 2), False, "plain"),
}
PUBLISHED = {
    "jamba": Shape(4096, 14336, 16, Routing(2, renormalise=False)),
    "granite": Shape(4096, 768, 72, Routing(10, renormalise=True), shared="plain"),
    "nemotron": Shape(2688, 1856, 128, Routing(6, True, "sigmoid", 2.5), False, "plain"),
    "qwen3-next": Shape(2048, 512, 512, Routing(10, renormalise=True), shared="gated"),
}


def arguments_of(shape, tokens, dtype):
    torch.manual_seed(0)
    width, inner, count, routing, gated, shared = shape
    up = randn(count, inner * (1 + gated), width, dtype=dtype).mul_(width**-0.5)
    down = randn(count, width, inner, dtype=dtype).mul_(inner**-0.5)
    bias = randn(count) / 4 if routing.score == "sigmoid" else None
    weights = ExpertWeights(up, down, "silu" if gated else "relu2", bias)
    x, output = randn(tokens, 2 * width, dtype=dtype).chunk(2, dim=1)  # with strided rows
    gate = randn(1, width, dtype=dtype) * width**-0.5 if shared == "gated" else None
    return x, randn(tokens, count), routing, weights, shared and SharedExpert(output, gate)


def mlp(x, up, down, activation):
    hidden = up.double() @ x
    if activation == "silu":
        return down.double() @ (F.silu(hidden.chunk(2)[0]) * hidden.chunk(2)[1])
    return down.double() @ hidden.relu() ** 2


def one_token(token, x, logits, routing, weights, shared):
    x, logits = x[token].double(), logits[token].double()
    scores = logits.softmax(0) if routing.score == "softmax" else logits.sigmoid()
    merit = (scores if weights.choice_bias is None else scores + weights.choice_bias).tolist()
    groups = torch.arange(len(merit)).view(routing.groups, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted(merit[expert] for expert in group)[-2:]))
    allowed = [expert for group in groups[: routing.chosen_groups] for expert in group]
    chosen = sorted(allowed, key=lambda expert: -merit[expert])[: routing.chosen]

    y = 0
    for expert in chosen:
        output = mlp(x, weights.up[expert], weights.down[expert], weights.activation)
        y += output * scores[expert] * routing.scale
    if routing.renormalise:
        y /= scores[chosen].sum()
    if shared:
        opening = 1 if shared.gate is None else (shared.gate.double() @ x).sigmoid()
        y += shared.output[token].double() * opening
    return y


def check(form, arguments, checked=None):
    y = kernels_of(form).run_experts(*arguments)
    checked = list(checked or range(len(y)))
    expected = torch.stack([one_token(token, *arguments) for token in checked])
    assert_close(y[checked], expected, arguments[0].dtype)
    return y


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("shape", SMALL)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_each_token_gets_its_experts(form, dtype, shape, tokens):
    check(form, arguments_of(SMALL[shape], tokens, dtype))


def check_with_norm(shape, tokens, dtype, residual_dtype):
    arguments, width = arguments_of(shape, tokens, dtype), shape.width
    residual, checked = (
        randn(tokens, width, dtype=residual_dtype),
        range(0, tokens, 1 + tokens // 24),
    )
    norm = NormWeights(randn(width, dtype=dtype) / 4, None, eps=0.1, offset=1.0, centred=False)
    total = residual[checked] + torch.stack([one_token(token, *arguments) for token in checked])
    normed = kernels_of("triton").add_experts_and_norm(*arguments, AddAndNorm(residual, norm))
    assert_close(residual[checked], total, dtype)
    expected = F.rms_norm(total, (width,), 1 + norm.weight.double(), eps=0.1)
    assert_close(normed[checked], expected, dtype)


@pytest.mark.parametrize("shape", ["shared-gate", "softmax"])
def test_the_sum_joins_the_residual_and_is_normalised(shape):
    check_with_norm(SMALL[shape], 3, torch.float16, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["granite", "nemotron", "qwen3-next"])
def test_the_sum_is_normalised_at_published_shapes(shape):
    check_with_norm(PUBLISHED[shape], 1000, torch.bfloat16, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "tokens", "is_prefetched"),
    [("qwen3-next", 256, True), ("qwen3-next", 16, False), ("nemotron", 256, False)],
)
def test_small_experts_are_prefetched_if_most_will_be_chosen(name, tokens, is_prefetched):
    width, inner, count, routing, gated, _ = PUBLISHED[name]
    up = torch.empty(count, inner * (1 + gated), width, dtype=torch.bfloat16, device="meta")
    weights, start = ExpertWeights(up, up.new_empty(count, width, inner), "silu", None), mock.Mock()
    with mock.patch.multiple(
        prefetch_experts.__module__, is_hopper=lambda: True, start_prefetch=start
    ):
        prefetch_experts(tokens, routing, weights)
    assert start.called == is_prefetched


def check_whole_block(shape, dtype, shared_inner):
    _, _, routing, weights, shared = arguments_of(shape, 1, dtype)
    width, residual = shape.width, randn(1, shape.width)
    norm = NormWeights(randn(width, dtype=dtype) / 4, None, eps=0.1, offset=1.0, centred=False)
    layer = ExpertsLayer(randn(shape.count, width, dtype=dtype) * width**-0.5, routing, weights)
    x = (F.rms_norm(residual, (width,), eps=0.1) * (1 + norm.weight.float())).to(dtype).double()
    if shared:
        up = randn(shared_inner * (1 + shape.gated), width, dtype=dtype) * width**-0.5
        down = randn(width, shared_inner, dtype=dtype) * shared_inner**-0.5
        layer = layer._replace(shared=SharedMatrices(up, down, shared.gate))
        shared = shared._replace(output=mlp(x.T, up, down, weights.activation).T)
    expected = one_token(0, x, x @ layer.router.double().T, routing, weights, shared)
    before, layer = residual.clone(), layer._replace(upcoming=layer.router if shared else None)
    kernels_of("triton").add_token_experts(residual, norm, layer)
    assert_close(residual - before, expected[None], dtype)


@pytest.mark.parametrize("shape", SMALL)
def test_one_token_goes_from_residual_to_residual(shape):
    check_whole_block(SMALL[shape], torch.float16, shared_inner=88)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["granite", "nemotron", "qwen3-next"])
def test_one_token_at_published_shapes(shape):
    check_whole_block(PUBLISHED[shape], torch.bfloat16, 2 * PUBLISHED[shape].inner)


@pytest.mark.parametrize("tokens", [17, 65, 130])
@pytest.mark.parametrize("form", FORMS)
def test_one_expert_overflows_a_tile_and_another_has_no_token(form, tokens):
    """Each number of tokens takes another size of tile."""
    shape = Shape(32, 80, 7, Routing(2, renormalise=True))
    x, logits, *rest = arguments_of(shape, tokens, torch.float16)
    logits[:, 2] = logits.max() + 0.1
    logits[:, 1] = -20
    check(form, (x, logits, *rest))


@pytest.mark.parametrize(
    ("tokens", "groups"), [(1, 1), (1, 3), (3, 3), pytest.param(300, 3, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("form", FORMS)
def test_each_rank_sums_only_its_own_experts(form, tokens, groups, monkeypatch):
    """The outputs of the others' choices are never written, and here hold NaN."""
    x, logits, routing, weights, _ = arguments_of(SMALL["groups"], tokens, torch.float32)
    routing = routing._replace(groups=groups, chosen_groups=min(groups, routing.chosen_groups))
    new_empty = torch.Tensor.new_empty

    def new_junk(*arguments, **options):
        made = new_empty(*arguments, **options)
        return made.fill_(torch.nan) if made.is_floating_point() else made

    monkeypatch.setattr(torch.Tensor, "new_empty", new_junk)
    y = 0
    for first in (0, 5, 10):
        own = {"up": weights.up[first:][:5], "down": weights.down[first:][:5]}
        part = weights._replace(**own, first_expert=first)
        y += kernels_of(form).run_experts(x, logits, routing, part, None)
    expected = [one_token(token, x, logits, routing, weights, None) for token in range(tokens)]
    assert_close(y, torch.stack(expected), torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_one_token_is_routed_as_it_is_in_a_batch(score):
    """Even with ties, and with the NaN of a padding token."""
    torch.manual_seed(0)
    routing, logits = Routing(4, renormalise=False, score=score), randn(2, 11).round()
    logits[1] = torch.nan
    in_batch = route(logits, routing, None, False, range(11)).experts
    alone = [rank_experts(row, routing, None, range(11))[0] for row in logits.split(1)]
    assert torch.stack(alone).equal(in_batch)


def test_an_invariant_plan_takes_no_gemv():
    """The GEMVs sum in an order of their own."""
    x, _, routing, weights, _ = arguments_of(SMALL["softmax"], 1, torch.float16)
    assert plan_experts(x, routing, 4, weights).as_gemvs
    assert not plan_experts(x, routing, 4, weights, invariant=True).as_gemvs


@pytest.mark.gpu
def test_an_invariant_plan_gives_a_token_the_same_bits_at_every_size():
    shape = Shape(192, 320, 45, Routing(3, renormalise=True))
    x, logits, routing, weights, _ = arguments_of(shape, 5000, torch.bfloat16)
    first, *others = (
        run_experts(x[:tokens], logits[:tokens], routing, weights, None, invariant=True)[0]
        for tokens in (1, 30, 500, 3000, 5000)
    )
    assert all(torch.equal(first, other) for other in others)


def test_a_few_tokens_among_many_experts():
    check("triton", arguments_of(Shape(32, 16, 70, Routing(2, True)), 3, torch.float32))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("shape", SMALL)
def test_padding_touches_no_other_token(shape, junk):
    x, logits, *rest = arguments = arguments_of(SMALL[shape], 4, torch.float32)
    x[1::2], logits[1::2] = junk, junk
    check("triton", arguments, checked=[0, 2])

    routing, weights, _ = rest
    for experts in route(logits, routing, weights.choice_bias, True, weights.held).experts.tolist():
        assert len(set(experts) & set(range(logits.shape[1]))) == routing.chosen


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 40, 256, 1000, 16384])
@pytest.mark.parametrize("shape", PUBLISHED)
def test_published_shapes_are_right_and_repeatable(shape, tokens):
    arguments = arguments_of(PUBLISHED[shape], tokens, torch.bfloat16)
    y = check("triton", arguments, checked=range(tokens - 1, -1, -1 - tokens // 24))
    assert y.isfinite().all()
    assert torch.equal(y, kernels_of("triton").run_experts(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [30, 500, 3000, 5000])
@pytest.mark.parametrize(("gated", "dtype"), [(True, torch.float16), (False, torch.bfloat16)])
def test_ragged_tiles_among_one_ranks_experts(gated, dtype, tokens):
    """Experts have from no token to nearly all, and no size is a whole number of tiles."""
    shape = Shape(192, 320, 45, Routing(3, renormalise=True), gated)
    x, logits, routing, weights, _ = arguments_of(shape, tokens, dtype)
    logits += torch.linspace(-2, 2, shape.count, device=DEVICE)
    logits[:, 20] += 9
    own = weights._replace(up=weights.up[5:], down=weights.down[5:], first_expert=5)
    weights.down[:5] = 0
    assert bool(plan_experts(x, routing, shape.count, own).pipeline) == is_hopper()
    y = kernels_of("triton").run_experts(x, logits, routing, own, None)
    wide = weights._replace(up=weights.up.float(), down=weights.down.float())
    assert_close(y, kernels_of("torch").run_experts(x.float(), logits, routing, wide, None), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_a_graph_follows_new_routing(tokens):
    run = kernels_of("triton").run_experts
    _, logits, *_ = arguments = arguments_of(SMALL["groups"], tokens, torch.bfloat16)
    run(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(*arguments)
    for _ in range(2):
        logits.copy_(torch.randn(logits.shape, device=DEVICE))
        graph.replay()
        assert torch.equal(y, check("triton", arguments))


@pytest.mark.slow
def test_the_benchmark_runs_at_a_tiny_size(monkeypatch, capsys):
    tiny = benchmark.Shape(32, 16, 4, Routing(2, renormalise=True), gated=True)
    monkeypatch.setattr(benchmark, "SHAPES", {"tiny": tiny})
    monkeypatch.setattr(benchmark, "TOKENS", [1, 4])
    benchmark.main(layers=1, repeats=1)
    assert capsys.readouterr().out.count("tiny") == 2
