import json
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from stateline import StatelineError
from stateline.protocol.worker_messages import ModelFacts
from stateline.tools.bench import suite
from stateline.tools.bench.roofline import Speeds, computed_limit, measure_speeds
from stateline.tools.bench.workloads import Lengths, Stopwatch, find_workload
from tests.checkpoints import count_experts
from tests.engine.parity import make_llm

H100 = Speeds(bytes_per_s=3.0e12, flop_per_s=786e12)
SHARED = {
    "device": "cuda:0",
    "device_name": "H100",
    "dtype": "bfloat16",
    "state_dtype": "bfloat16",
    "max_model_len": 4096,
    "max_num_seqs": 384,
    "max_num_batched_tokens": 8192,
}
CODESTRAL = ModelFacts(
    architecture="Mamba2ForCausalLM",
    vocab_size=32768,
    weight_bytes=2 * 7_285_403_648,
    block_parameters=7_285_403_648 - 2 * 32768 * 4096,
    head_parameters=32768 * 4096,
    block_bytes=2 * (7_285_403_648 - 2 * 32768 * 4096),
    head_bytes=2 * 32768 * 4096,
    state_bytes=2 * 64 * (128 * 64 * 128 + 3 * 10240),
    kv_bytes_per_token=0,
    attention_width=0,
    **SHARED,
)
BAMBA = ModelFacts(
    architecture="BambaForCausalLM",
    vocab_size=128256,
    weight_bytes=2 * 9_780_235_392,
    block_parameters=9_780_235_392 - 2 * 128256 * 4096,
    head_parameters=128256 * 4096,
    block_bytes=2 * (9_780_235_392 - 2 * 128256 * 4096),
    head_bytes=2 * 128256 * 4096,
    state_bytes=2 * 29 * (128 * 64 * 128 + 3 * 8448),
    kv_bytes_per_token=2 * 3 * 2 * 8 * 128,
    attention_width=3 * 4096,
    **SHARED,
)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [(CODESTRAL, [4.82, 8.08, 18.0, 55_000]), (BAMBA, [6.19, 7.73, 12.4, 45_000])],
)
def test_limits_on_an_h100(facts, expected):
    names = ["decode1", "decode64", "decode256", "prefill"]
    limits = [computed_limit(find_workload(name), facts, H100) for name in names]
    assert limits == pytest.approx(expected, rel=0.012)


def test_a_limit_counts_the_experts_chosen_and_the_bytes_held():
    """Of 3 GB, 2.4 are 4-bit experts, and a token chooses an eighth of those."""
    sizes = {"block_bytes": 3e9, "expert_bytes": 2.4e9, "head_bytes": 0, "state_bytes": 0}
    sizes |= {"block_parameters": 5.1e9, "expert_parameters": 4.8e9, "head_parameters": 0}
    facts, even = replace(CODESTRAL, **sizes), np.full(64, 1 / 8)

    def limit(name, routing=even):
        return computed_limit(find_workload(name), facts, H100, routing)

    assert limit("decode1") == pytest.approx(0.3)
    assert limit("decode2") == pytest.approx(0.2 + 0.8 * 15 / 64)
    assert limit("decode256") == pytest.approx(1)
    assert limit("decode256", routing=np.repeat([1, 0], [8, 56])) == pytest.approx(0.3)
    assert limit("prefill32k") == pytest.approx(786e12 / (2 * 0.9e9))


def test_a_prompts_limit_leaves_out_the_pruned_blocks(checkpoint, tmp_path):
    config = json.loads((checkpoint("qwen3_moe") / "config.json").read_text())
    limits, even = (
        [],
        np.array([config["num_experts_per_tok"] / count_experts(checkpoint("qwen3_moe"))]),
    )
    for layers in (2, 3):
        changes = {"num_hidden_layers": layers, "mlp_only_layers": [], "decoder_sparse_step": 1}
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        facts = make_llm(tmp_path, load_format="dummy").facts
        limits.append(computed_limit(find_workload("prefill32k"), facts, H100, even))
    assert limits[0] / limits[1] == pytest.approx(2, rel=1e-3)  # one layer's work, and two's


def test_the_long_workloads():
    assert find_workload("prefill128k").requests == [(128_000, 1)]
    assert find_workload("decode32k").requests == [(32_000, 512)] * 4


def test_random_weights_spread_tokens_over_the_experts(checkpoint, tmp_path):
    config = json.loads((checkpoint("qwen3_moe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 6}))
    llm = make_llm(tmp_path, load_format="dummy", worker_extension_cls=suite._EXTENSION)
    llm.collective_rpc("spread_over_experts")
    shares = suite.measure_routing(llm, Stopwatch(llm))
    even = config["num_experts_per_tok"] / count_experts(checkpoint("qwen3_moe"))
    assert shares.mean() == pytest.approx(even)
    assert shares.std() < even / 3


def test_no_figure_of_a_model_with_experts_passes_its_limit(stateline, checkpoint):
    flags = ["--load-format", "dummy", "--repeats", "1", "--json", "--workloads", "decode2"]
    report = json.loads(stateline("bench", checkpoint("qwen3_moe"), *flags).out)
    assert 0 < report["facts"]["expert_bytes"] < report["facts"]["block_bytes"]
    assert (
        0 < report["workloads"]["decode2"]["limit"] < report["workloads"]["decode2"]["ms_per_step"]
    )


def test_the_mixed_limit_is_below_what_decoding_alone_allows():
    decoding = 384 / computed_limit(find_workload("decode384"), CODESTRAL, H100) * 1e3
    assert decoding / 2 < computed_limit(find_workload("mixed"), CODESTRAL, H100) < decoding


def test_the_mixed_lengths_never_change():
    requests = find_workload("mixed").requests
    assert (len(requests), requests[0]) == (512, (964, 297))
    assert [sum(column) for column in zip(*requests, strict=True)] == [286138, 154791]


class RecordingLLM:
    facts = CODESTRAL
    image_token_id = None

    def __init__(self, cached=0, missing=0):
        self.prompts, self.cached, self.missing = [], cached, missing

    def generate(self, prompts, params, use_tqdm):
        self.prompts += [tuple(prompt["prompt_token_ids"]) for prompt in prompts]
        outputs = [SimpleNamespace(token_ids=[0] * (p.max_tokens - self.missing)) for p in params]
        return [SimpleNamespace(num_cached_tokens=self.cached, outputs=[o]) for o in outputs]


def test_every_run_has_fresh_prompts():
    llm = RecordingLLM()
    Stopwatch(llm).measure(find_workload("decode4"), repeats=3)
    assert len(set(llm.prompts)) == len(llm.prompts) == 2 * (1 + 3) * 4


@pytest.mark.parametrize("fault", [{"cached": 16}, {"missing": 1}])
def test_a_cache_hit_or_a_short_output_voids_the_timing(fault):
    with pytest.raises(StatelineError, match="void"):
        Stopwatch(RecordingLLM(**fault)).measure(find_workload("decode1"), repeats=1)


@pytest.fixture(scope="module", autouse=True)
def _measure_the_device_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stateline.tools.bench.suite.measure_speeds", cache(measure_speeds))
        yield


@pytest.fixture
def bench(stateline, checkpoint, tmp_path):
    shutil.copy(checkpoint("mamba2") / "config.json", tmp_path)
    flags = ["--load-format", "dummy", "--device", "cpu", "--max-num-seqs", "4", "--repeats", "1"]
    return lambda *arguments: stateline("bench", tmp_path, *flags, *arguments)


def test_json_from_a_bare_config(bench):
    report = json.loads(bench("--json", "--workloads", "decode2").out)
    decode = report["workloads"]["decode2"]
    seconds = decode["seconds"][0] - decode["first_token_seconds"][0]
    assert decode["ms_per_step"] == pytest.approx(seconds / 255 * 1e3)
    assert decode["output_tok_s"] == pytest.approx(2 * 256 / decode["seconds"][0])
    assert 0 < decode["limit"] < decode["ms_per_step"]
    assert report["facts"]["max_num_seqs"] == 4
    assert report["startup_s"]["total"] > 0


def test_images_from_a_bare_config(stateline, checkpoint, tmp_path, monkeypatch):
    shutil.copy(checkpoint("mllama") / "config.json", tmp_path)
    few = find_workload("images")._replace(requests=[Lengths(8, 4)] * 2)
    monkeypatch.setattr("stateline.tools.bench.suite.find_workload", lambda _: few)
    flags = ["--load-format", "dummy", "--device", "cpu", "--max-num-seqs", "2", "--repeats", "1"]
    run = stateline("bench", tmp_path, *flags, "--workloads", "images", "--json")
    images = json.loads(run.out)["workloads"]["images"]
    assert images["output_tok_s"] == pytest.approx(2 * 4 / images["seconds"][0])


@pytest.mark.parametrize(("name", "requests", "cached"), [("chat", 1, 127), ("stem", 4, 3 * 128)])
def test_shared_prompts_beside_cold_ones(bench, monkeypatch, name, requests, cached):
    small = find_workload(name)._replace(requests=[Lengths(160, 1)] * requests, shared=128)
    monkeypatch.setattr("stateline.tools.bench.suite.find_workload", lambda _: small)
    result = json.loads(bench("--json", "--workloads", name).out)["workloads"][name]
    assert result["cached_tokens"] == [cached]
    assert result["times_cold"] == pytest.approx(result["cold_seconds"][0] / result["seconds"][0])
    assert result["limit"] == (5 if name == "chat" else 2.5)


def test_the_table(bench, monkeypatch):
    short = find_workload("prefill")._replace(requests=[Lengths(64, 1)] * 8)
    monkeypatch.setattr("stateline.tools.bench.suite.find_workload", lambda _: short)
    run = bench("--workloads", "prefill")
    assert run.status == 0
    assert all(words in run.out for words in ("prefill", "input tokens/s", "4 sequences"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--workloads", "decode0"], "decodeN"),
        (["--workloads", ""], "at least one name"),
        (["--workloads", "prefill", "--max-model-len", "512"], "2049 tokens"),
        (["--workloads", "images"], "a model that takes images"),
    ],
)
def test_a_workload_that_cannot_run_is_refused(bench, arguments, complaint):
    run = bench(*arguments)
    assert run.status == 1 and complaint in run.err
