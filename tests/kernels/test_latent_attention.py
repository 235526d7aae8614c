"""MLA's cache and its attention, against dense float64."""

import pytest
import torch

from stateline.cache.specs import KVSpec
from stateline.kernels.kv_format import dequantize_kv, quantize_kv
from tests.kernels.harness import DEVICE, DRAFTED, DTYPES, FORMS, PADDED, SCHEDULE, Drafted, Harness

SMALL, KIMI = (3, 48, 8), (32, 512, 64)  # heads, latents, and the shared channels of a key
FEW_STEPS = [(1, 70), (1, 1), Drafted((3, 2), (9, 5)), (1, 3)]


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    if DEVICE.type == "cpu":  # the interpreter takes its time over the empty ones
        monkeypatch.setattr("stateline.kernels.triton.latent_attention._MAX_SPLITS", 2)


def check_latent_attention(form, dtype, shape, fp8_kv, schedule, padded=None):
    torch.manual_seed(0)
    heads, *sizes = shape
    spec, scale = KVSpec(1, sizes[0], value_size=sizes[1]), sum(sizes) ** -0.5
    harness = Harness(form, [KVSpec(1, 8), spec], dtype, schedule=schedule, fp8_kv=fp8_kv)
    queries = harness.inputs(heads, sum(sizes), dtype=dtype)
    given = cached = [
        harness.inputs(sizes[0], dtype=dtype),
        harness.inputs(sizes[1], dtype=dtype) * 3,
    ]
    if fp8_kv:
        cached = [dequantize_kv(*quantize_kv(part, None), dtype) for part in given]
    scores = torch.einsum("sqhd,skd->shqk", queries.double(), torch.cat(cached, 2).double()) * scale
    weights = scores.masked_fill(torch.ones_like(scores[0, 0]).triu(1) > 0, -torch.inf).softmax(-1)
    expected = torch.einsum("shqk,skd->sqhd", weights, cached[0].double())

    for step_sizes in schedule:
        (step, at), kv = harness.step(step_sizes, padded), harness.arena.kv[spec]
        harness.kernels.store_latents(given[0][at], given[1][at], kv, step)
        query, shared_query = queries[at].split(sizes, dim=2)
        y = harness.kernels.attend_to_latents(query.contiguous(), shared_query, kv, scale, step)
        harness.assert_close(y, expected[at], dtype)


@pytest.mark.parametrize(
    ("dtype", "fp8_kv"),
    [
        (torch.float32, False),
        pytest.param(torch.float16, True, marks=pytest.mark.slow),
        pytest.param(torch.float16, False, marks=pytest.mark.slow),
        pytest.param(torch.float32, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_prompts_decoding_and_drafts(form, dtype, fp8_kv):
    check_latent_attention(form, dtype, SMALL, fp8_kv, FEW_STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("fp8_kv", [False, True])
def test_latents_of_several_slices(fp8_kv):
    check_latent_attention("triton", torch.float16, (2, 288, 64), fp8_kv, [(40,), (1,)])


def test_a_step_that_is_padded_for_a_graph():
    sizes, padded = PADDED[1]
    check_latent_attention("triton", torch.float32, SMALL, False, [sizes], padded)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_kv", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "schedule",
    [SCHEDULE, DRAFTED, [(2500,), (1,), (70,)], [(3,) * 260, (1,) * 260]],
    ids=["few", "drafts", "long", "many"],
)
def test_at_the_published_shape(schedule, dtype, fp8_kv):
    check_latent_attention("triton", dtype, KIMI, fp8_kv, schedule)
