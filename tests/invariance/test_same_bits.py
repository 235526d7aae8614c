"""With `batch_invariant`, no batch, budget, hit, preemption, draft or graph changes a bit."""

import os
from pathlib import Path
from random import Random

import pytest
import torch

from tests.draft_heads import KINDS_WITH_A_HEAD, mtp
from tests.engine.parity import CPP, TRITON
from tests.families import families, slow_unless
from tests.invariance.traffic import compare, generate
from tests.together import on_engine
from tests.together.scenario import Request, Scenario

DTYPES = ("bfloat16", "float32")
PATHS = [pytest.param(CPP, id="cpp"), pytest.param(TRITON, id="triton", marks=pytest.mark.gpu)]
QUICK = {("bamba", "float32"), ("qwen3_next", "bfloat16")}


def narrow_memory(scenario, rng):
    scenario.arguments["kv_cache_dtype"] = "fp8"
    if scenario.kind not in on_engine.MAMBA1:
        scenario.arguments["mamba_ssm_cache_dtype"] = "int8"


# Each changes the scenario, as in tests/together.
FEATURES = {
    "fp8": on_engine.arguments(quantization=["fp8"]),
    "packed weights": on_engine.packed_weights,
    "8-bit memory": narrow_memory,
    "adapters": on_engine.tune_adapters,
    "draft head": on_engine.speculate_with_a_head,
    "2 ranks": on_engine.arguments(tensor_parallel_size=[2], enable_expert_parallel=[True, False]),
    "4 ranks": on_engine.arguments(tensor_parallel_size=[4]),
    "2 stages": on_engine.arguments(pipeline_parallel_size=[2]),
}
KINDS = ("bamba", "bart", "jamba", "kimi_linear", "lfm3", "nemotron_h", "qwen3_next", "zamba2")
WITH_FEATURES = [
    *((kind, name) for kind in KINDS for name in FEATURES if name not in ("draft head", "4 ranks")),
    *((kind, "draft head") for kind in KINDS_WITH_A_HEAD),
    ("bamba", "4 ranks"),
    ("llama", "4 ranks"),
]


def scenario_of(kind, folder, scratch, path, dtype, batch_invariant=True):
    arguments = {"device": "auto", **path, "dtype": dtype, "batch_invariant": batch_invariant}
    return Scenario(kind, folder, folder, scratch, arguments | {"kv_cache_memory_bytes": 2**25})


def assert_same_bits(scenario, rng, **options):
    found = compare(scenario, rng, **options)
    assert found.compared > 200
    assert found.differences == []
    assert found.missing == []


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param(kind, dtype, marks=slow_unless((kind, dtype) in QUICK))
        for kind in families()
        for dtype in DTYPES
    ],
)
@pytest.mark.parametrize("path", PATHS)
def test_every_architecture(checkpoint, tmp_path, path, kind, dtype):
    scenario = scenario_of(kind, checkpoint(kind), tmp_path, path, dtype)
    assert_same_bits(scenario, Random(f"{kind}/{dtype}"))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", PATHS)
def test_the_default_mode_differs(checkpoint, tmp_path, path, dtype):
    scenario = scenario_of("bamba", checkpoint("bamba"), tmp_path, path, dtype, False)
    assert compare(scenario, Random(f"bamba/{dtype}")).differences


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "feature"), WITH_FEATURES)
@pytest.mark.parametrize("path", PATHS)
def test_with_other_features(checkpoint, tmp_path, path, kind, feature):
    if path is TRITON and feature.endswith(("ranks", "stages")):
        path = path | {"enforce_eager": True}  # threads can't capture graphs side by side
    rng = Random(f"{kind}/{feature}")
    scenario = scenario_of(kind, checkpoint(kind), tmp_path, path, rng.choice(DTYPES))
    FEATURES[feature](scenario, rng)
    assert_same_bits(scenario, rng)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", PATHS)
def test_falcon_h1_without_biases(tmp_path, path, dtype):
    """Only then would its mixers overlap, in a step of one token."""
    biases = ["attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"]
    changes = dict.fromkeys(biases, False) | {"num_hidden_layers": 3}
    folder = families()["falcon_h1"].write(tmp_path, **changes)
    assert_same_bits(scenario_of("falcon_h1", folder, tmp_path, path, dtype), Random(dtype))


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jamba", "lfm3"])
def test_with_several_threads(checkpoint, tmp_path, three_threads, kind):
    """Where a thread's share of a tensor ends depends on the batch."""
    scenario = scenario_of(kind, checkpoint(kind), tmp_path, CPP, "float32")
    assert_same_bits(scenario, Random(5), longest=500)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["nemotron-h", "qwen3.5"])
@pytest.mark.parametrize("path", PATHS)
def test_the_trained_models(tmp_path, path, name, dtype):
    folder = Path(os.environ.get("STATELINE_SHARED", "/nonexistent"), "trained", name)
    if not folder.is_dir():
        pytest.skip("needs STATELINE_SHARED")
    scenario = scenario_of("llama", folder, tmp_path, path, dtype)  # for a text model's prompts
    scenario.arguments |= {"speculative_config": mtp(), "kv_cache_memory_bytes": 2**28}
    assert_same_bits(scenario, Random(f"{name}/{dtype}"), longest=1200)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kimi_linear", "lfm3", "mllama", "zamba2"])
def test_the_triton_kernels_agree_with_the_cpus(checkpoint, tmp_path, kind):
    """This one also runs in the interpreter."""
    scenario, rng = scenario_of(kind, checkpoint(kind), tmp_path, {}, "float32"), Random(0)
    on_engine.tune_adapters(scenario, rng)
    options = {"temperature": 0, "max_tokens": 2, "logprobs": 0}
    requests = [Request(it, options, adapter=n) for n, it in enumerate(scenario.prompts(5, 3))]
    on_cpu, in_triton = (
        [
            it.outputs[0].cumulative_logprob
            for it in generate(scenario, scenario.start(**on), requests)
        ]
        for on in (CPP, TRITON)
    )
    assert in_triton == pytest.approx(on_cpu, abs=1e-3)
