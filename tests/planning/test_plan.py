"""`stateline plan`, against measured figures and against running engines."""

import json
from pathlib import Path

import pytest
import torch

from stateline import LLM
from stateline.config.engine import EngineConfig
from stateline.loading.files import ModelFiles
from stateline.tools.capacity import alternatives, budget
from stateline.worker.worker import Worker
from tests.draft_heads import mtp, with_draft_head
from tests.engine.parity import make_llm
from tests.families import families
from tests.internals import engine_of
from tests.parallel.threads import on_ranks
from tests.quantization.checkpoints import compressed_tensors, held_bytes
from tests.quantization.test_offload import link  # noqa: F401

H100_GIB = 79.18  # what CUDA reports of its 80 GB
RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
QUICK = ("zamba2", "mllama", "granitemoehybrid")
KINDS = [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in families()]


@pytest.mark.parametrize(
    ("name", "arguments", "gib"),
    [
        ("minitron-4b", {}, 7.81),
        ("nemotron-3-8b", {}, 15.91),
        ("nemotron-4-340b", {"tensor_parallel_size": 8, "quantization": "fp8"}, 40.90),
        ("nemotron-4-340b", {"tensor_parallel_size": 8, "cpu_offload_gb": 20}, 59.38),
    ],
)
def test_the_weights_that_vllm_logged(plan, folder_of, name, arguments, gib):
    report = plan(folder_of(name), **arguments)
    assert report["weights_gib_per_gpu"] == pytest.approx(gib, rel=0.02)
    assert report["fits"] and report["alternatives"] == []


def test_the_sequences_that_an_h100_ran(plan, folder_of):
    facts = json.loads((RESULTS / "stateline-bamba-9b.json").read_text())["facts"]
    report = plan(folder_of("bamba-9b"), H100_GIB, max_model_len=facts["max_model_len"])
    assert report["max_num_seqs"] == pytest.approx(facts["max_num_seqs"], rel=0.05)
    assert report["weights_gib_per_gpu"] * 2**30 == facts["weight_bytes"]
    assert report["kv_kib_per_token"] * 2**10 == facts["kv_bytes_per_token"]
    assert 1 < report["state_mib_per_sequence"] * 2**20 / facts["state_bytes"] < 1.15  # with rings


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("codestral-7b", {}), ("minitron-4b", {}), ("bamba-9b", {"quantization": "fp8"})],
)
def test_the_sequences_that_this_gpu_runs(plan, folder_of, name, arguments):
    gib = torch.cuda.get_device_properties().total_memory / 2**30
    report = plan(folder_of(name), gib, max_model_len=4096, **arguments)
    arguments = arguments | {"load_format": "dummy", "enforce_eager": True, "max_model_len": 4096}
    worker = engine_of(LLM(folder_of(name), skip_tokenizer_init=True, **arguments)).executor.worker
    fitting = worker.pages // worker.layout.sequence_pages(4096)
    print(f"{name}: {report['sequences'][-1]['count']} planned, {fitting} in the engine")
    assert report["sequences"][-1]["count"] == pytest.approx(fitting, rel=0.05)
    assert report["max_num_seqs"] == pytest.approx(worker.facts.max_num_seqs, rel=0.05)


@pytest.mark.parametrize("more", [{}, {"quantization": "fp8"}], ids=["wide", "fp8"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_holds_what_is_planned(plan, checkpoint, kind, more):
    folder = checkpoint(kind)
    arguments = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**21, "max_num_seqs": 8, **more}
    arguments |= {"tensor_parallel_size": 2, "pipeline_parallel_size": 1 if more else 2}
    report, config = plan(folder, **arguments), EngineConfig(str(folder), device="cpu", **arguments)

    def start(ranks):
        return Worker(config, ModelFiles.open(str(folder)), ranks)

    for worker in on_ranks(start, 2, config.pipeline_parallel_size):
        stage = report["stages"][worker.ranks.pipeline.rank]
        assert held_bytes(worker.model) == pytest.approx(stage["weights_gib_per_gpu"] * 2**30, 0.02)
        assert worker.pages * worker.layout.page_bytes == stage["arena_gib_per_gpu"] * 2**30
        assert worker.facts.max_model_len == report["max_model_len"]


def test_replicas_share_no_experts(plan, stateline, checkpoint):
    folder, split = checkpoint("qwen3_next"), {"tensor_parallel_size": 2}
    one, three = plan(folder, **split), plan(folder, data_parallel_size=3, **split)
    assert (three["gpus"], three["replicas"]) == (6, 3) and three["stages"] == one["stages"]
    _, out, _ = stateline("plan", folder, "-dp", 3, "-tp", 2, "-ep")
    assert "3 replicas each hold the whole model, and share no experts" in out
    assert "Each of the 2 tensor-parallel ranks holds whole experts" in out
    _, out, _ = stateline("plan", folder, "-dp", 3, "-ep", "--gpu-memory-gib", 1)
    assert "Experts are split only if tensor_parallel_size is above 1" in out


@pytest.mark.parametrize(
    "more",
    [
        {"quantization": "fp8"},
        {"cpu_offload_gb": 50 / 2**20},
        {"quantization": "fp8", "cpu_offload_gb": 20 / 2**20, "pipeline_parallel_size": 2},
    ],
    ids=["fp8", "offload", "both in stages"],
)
def test_a_worker_counts_the_planned_weights(plan, checkpoint, link, more):  # noqa: F811
    folder, arguments = checkpoint("bamba"), {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**21}
    config = EngineConfig(str(folder), device="cpu", **arguments, **more)
    stages, plain = plan(folder, **arguments, **more)["stages"], plan(folder, **arguments)

    def start(ranks):
        return Worker(config, ModelFiles.open(str(folder)), ranks)

    counted = [worker.setup.weight_bytes for worker in on_ranks(start, 1, len(stages))]
    assert counted == [stage["weights_gib_per_gpu"] * 2**30 for stage in stages]
    assert sum(counted) < plain["weights_gib_per_gpu"] * 2**30


def test_8_bit_memory_fits_more_sequences(plan, folder_of):
    def gain(name, **narrow):
        reports = (plan(folder_of(name), H100_GIB, **each) for each in (narrow, {}))
        more, fewer = (report["sequences"][0]["count"] for report in reports)
        return more / fewer

    assert gain("codestral-7b", mamba_ssm_cache_dtype="int8") > 1.6
    fp8 = {"kv_cache_dtype": "fp8"}
    assert gain("minitron-4b", **fp8) > 1.9
    assert plan(folder_of("minitron-4b"), **fp8)["kv_kib_per_token"] == 65


def test_speculation_is_counted(plan, checkpoint):
    target, draft = checkpoint("bamba"), checkpoint("llama")
    ngram = {"method": "ngram", "num_speculative_tokens": 8}
    drafted = {"model": str(draft), "num_speculative_tokens": 8}
    arguments = {"dtype": "float32", "kv_cache_memory_bytes": 2**22, "max_num_seqs": 256}
    plain, own = plan(target, **arguments), plan(draft, **arguments)
    wider, both = (
        plan(target, speculative_config=json.dumps(c), **arguments) for c in (ngram, drafted)
    )
    assert wider["state_mib_per_sequence"] > plain["state_mib_per_sequence"]
    for figure in ("weights_gib_per_gpu", "kv_kib_per_token"):
        assert both[figure] == plain[figure] + own[figure]
    llm = make_llm(target, speculative_config=drafted, **arguments)
    assert both["max_num_seqs"] == llm.facts.max_num_seqs < plain["max_num_seqs"]


def test_the_host_tier_is_counted(plan, stateline, checkpoint):
    folder, size = checkpoint("bamba"), {"kv_offloading_size": 8 / 1024}
    report, llm = plan(folder, dtype="float32", **size), make_llm(folder, **size)
    assert report["host_tier_gib_per_gpu"] == pytest.approx(8 / 1024, rel=0.01)
    pages = engine_of(llm).executor.layout.sequence_pages(256)
    assert report["sequences"][0]["on_host"] == llm.facts.host_pages // pages > 0
    assert "Prefixes on the host" in stateline("plan", folder, "--kv-offloading-size", 1)[1]


def test_a_draft_head_is_counted(plan, checkpoint, tmp_path):
    folder = with_draft_head(checkpoint("qwen3_next"), tmp_path)
    plain = plan(folder, dtype="float32")
    figures = plan(folder, dtype="float32", speculative_config=json.dumps(mtp()))
    weight_bytes = make_llm(folder, speculative_config=mtp()).facts.weight_bytes
    assert plain["weights_gib_per_gpu"] < figures["weights_gib_per_gpu"] == weight_bytes / 2**30
    assert figures["kv_kib_per_token"] == 2 * plain["kv_kib_per_token"]


def test_a_published_fp8_config_is_enough(plan, folder_of):
    quantized = plan(folder_of("minitron-4b"), quantization="fp8")["weights_gib_per_gpu"]
    published = folder_of("minitron-4b", quantization_config=compressed_tensors())
    assert plan(published)["weights_gib_per_gpu"] == quantized < 5.4


def test_sequences_at_several_lengths(plan, folder_of):
    report = plan(folder_of("minitron-4b", max_position_embeddings=5000), 24)
    assert [row["length"] for row in report["sequences"]] == [256, 1024, 4096, 5000]
    assert (report["kv_kib_per_token"], report["state_mib_per_sequence"]) == (128, 0)
    assert report["sequences"][1]["count"] == int(report["arena_gib_per_gpu"] * 8)
    parts = sum(report[f"{part}_gib_per_gpu"] for part in ("weights", "working", "arena"))
    assert parts == pytest.approx(24 * 0.92, abs=0.01)
    assert [row["length"] for row in plan(folder_of("codestral-7b"))["sequences"]] == [None]


@pytest.mark.parametrize(
    ("name", "gib", "expected"),
    [
        ("nemotron-3-8b", 20, [{"quantization": "fp8"}, {"tensor_parallel_size": 2}]),
        pytest.param(
            "nemotron-4-340b",
            80,
            [
                {"tensor_parallel_size": 8, "quantization": "fp8"},
                {"tensor_parallel_size": 8, "pipeline_parallel_size": 2},
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_set_ups_on_offer_fit_and_are_the_smallest(plan, folder_of, name, gib, expected):
    report = plan(folder_of(name), gib)
    assert not report["fits"] and report["max_num_seqs"] == 0
    offered = [other["arguments"] for other in report["alternatives"]]
    assert all(arguments in offered for arguments in expected)
    assert any("cpu_offload_gb" in arguments for arguments in offered)
    for arguments in offered:
        assert plan(folder_of(name), gib, max_model_len=4096, **arguments)["fits"]
        if amount := arguments.get("cpu_offload_gb"):
            less = arguments | {"cpu_offload_gb": amount - 1}
            assert not plan(folder_of(name), gib, max_model_len=4096, **less)["fits"]


def test_a_shorter_length_is_offered(plan, folder_of):
    folder = folder_of("minitron-4b", num_hidden_layers=4, max_position_embeddings=2**21)
    report = plan(folder, 16, max_model_len=2**20)
    assert "Lower max_model_len" in report["problem"]
    assert report["alternatives"][0]["arguments"] == {
        "max_model_len": plan(folder, 16)["max_model_len"]
    }


def test_the_servers_smaller_steps_are_offered(plan, folder_of):
    child = pytest.importorskip("stateline.engine.client.core_process")
    folder = folder_of("codestral-7b", num_hidden_layers=2)
    smaller = {"max_num_batched_tokens": child.GPU_TOKEN_BUDGET}
    report = plan(folder, 3)
    assert not report["fits"] and report["alternatives"][0]["arguments"] == smaller
    assert plan(folder, 3, **smaller)["fits"]


def test_a_cut_length_is_told(stateline, folder_of):
    folder = folder_of("minitron-4b", num_hidden_layers=4, max_position_embeddings=2**21)
    assert (
        "cut from the config's 2,097,152 to"
        in stateline("plan", folder, "--gpu-memory-gib", 16).out
    )
    assert "cut" not in stateline("plan", folder, "--max-model-len", 4096).out


def test_language_model_only_leaves_out_the_tower_and_its_features(stateline, plan, checkpoint):
    folder = checkpoint("qwen3_5_images")
    arguments = ["plan", folder, "--json", "--gpu-memory-gib", 80, "--language-model-only"]
    seeing, blind = plan(folder), json.loads(stateline(*arguments)[1])
    assert seeing["weights_gib_per_gpu"] > blind["weights_gib_per_gpu"]
    assert seeing["cross_mib_per_input"] > 0 == blind["cross_mib_per_input"]


def test_a_set_up_on_offer_holds_its_text_beside_an_image(plan, folder_of):
    folder = folder_of("small-mllama")
    arguments = {"kv_cache_memory_bytes": 40 * 2**20}
    whole = plan(folder, **arguments)
    too_little = whole["weights_gib_per_gpu"] + whole["working_gib_per_gpu"] + 0.4
    assert whole["max_model_len"] < 4096 <= 40 * 2**10 / whole["kv_kib_per_token"]
    offered = plan(folder, too_little, **arguments)["alternatives"]
    assert offered and {other["length"] for other in offered} == {4096}


def test_offload_is_not_tried_against_too_small_an_arena(stateline, folder_of, monkeypatch):
    tried = []

    def make_budget(config, *others):
        tried.append(config.cpu_offload_gb)
        return budget.make_budget(config, *others)

    monkeypatch.setattr(alternatives, "make_budget", make_budget)
    folder = folder_of("codestral-7b", num_hidden_layers=2)
    out = stateline("plan", folder, "--kv-cache-memory-bytes", 1000).out
    assert "leave out --kv-cache-memory-bytes" in out and set(tried) == {0}


def test_the_tables(stateline, folder_of):
    folder = folder_of("minitron-4b", num_hidden_layers=4)
    status, out, _ = stateline("plan", folder, "-pp", 2, "--gpu-memory-gib", 24)
    assert status == 0 and "on 2 GPUs of 24 GiB" in out and "It fits" in out
    assert "by stage: 1.77, 1.77 GiB" in out and "8.00 KiB" in out
    assert (
        "2 GPUs: --tensor-parallel-size 2\n"
        in stateline("plan", folder, "--gpu-memory-gib", 7.5).out
    )
    assert "No split, FP8 or offload" in stateline("plan", folder, "--gpu-memory-gib", 0.1).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu-memory-gib", 0], "must be above 0"),
        (["--gpu-memory-gib", "nan"], "must be above 0"),
        (["-tp", 5], "The sizes that can are 1, 2, 3, 4, 6,"),
        (["--quantization", "awq"], "needs a checkpoint that is stored in"),
        (["--device", "cpu"], "A plan is for GPUs"),
    ],
)
def test_bad_flags_get_one_error(stateline, folder_of, flags, message):
    status, out, err = stateline("plan", folder_of("minitron-4b"), *flags)
    assert (status, out) == (1, "") and message in err
