"""A healthy engine raises no alarm."""

import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from stateline.tools.verify.transformers_reference import TransformersReference
from tests.checkpoints import NATIVE, edit_config, randomise
from tests.families import delta_net, dense, families
from tests.models import test_published_configs as published
from tests.quantization.checkpoints import compressed_tensors, write_fp8
from tests.verify.faults import plant, run_verify

IN_CI = {("mllama", "bfloat16", 0), ("minimind", "float32", 0)}
SEEDS = range(3)


def reshuffled(source, folder, seed):
    """Another random model: each tensor keeps its values, in a new order."""
    shutil.copytree(source, folder)
    tensors, generator = load_file(folder / "model.safetensors"), torch.manual_seed(seed)
    for name, tensor in sorted(tensors.items()):
        order = torch.randperm(tensor.numel(), generator=generator)
        tensors[name] = tensor.flatten()[order].view(tensor.shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_passes(report):
    assert report.verdict in ("match", "rounding"), json.dumps(report.as_json(), indent=1)


def cases():
    for kind in families():
        for dtype in ("float32", "bfloat16"):
            for seed in SEEDS:
                in_ci = (kind, dtype, seed) in IN_CI
                yield pytest.param(
                    kind, dtype, seed, "cpu", marks=[] if in_ci else pytest.mark.slow
                )
                marks = [pytest.mark.gpu, pytest.mark.slow] if seed else [pytest.mark.gpu]
                yield pytest.param(kind, dtype, seed, "cuda", marks=marks)


@pytest.mark.parametrize(("kind", "dtype", "seed", "device"), list(cases()))
def test_every_architecture(checkpoint, tmp_path, kind, dtype, seed, device):
    folder = reshuffled(checkpoint(kind), tmp_path / "model", seed)
    report = run_verify(folder, dtype, device=device, max_tokens=(8, 16, 32)[seed])
    assert_passes(report)
    is_known = kind.removesuffix("_images") in CONFIG_MAPPING  # not MiniMind, or LFM3 in 5.17
    assert report.reference.startswith("transformers" if is_known else "Stateline")
    has_encoder = kind in ("mllama", "bart") or kind.endswith("_images")
    assert (report.layers[0].name == "encoder") == has_encoder
    skipped = {check.name for check in report.checks if check.verdict == "skipped"}
    assert skipped - {"speculative"} == ({"graphs"} if device == "cpu" else set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "arguments"),
    [
        (NATIVE, "float32", {}),
        ("bamba", "float16", {}),
        ("bamba", "float32", {"mamba_ssm_cache_dtype": "bfloat16"}),
        ("qwen3_5", "float32", {"mamba_ssm_cache_dtype": "int8"}),
        ("bamba", "bfloat16", {"mamba_ssm_cache_dtype": "int8", "kv_cache_dtype": "fp8"}),
        ("nemotron", "float32", {"kv_cache_dtype": "fp8"}),
        ("mllama", "float32", {"kv_cache_dtype": "fp8"}),
        ("minimind", "float32", {"against": {"kv_cache_dtype": "fp8"}}),
        ("bamba", "float32", {"max_model_len": 40, "max_num_seqs": 1}),
        ("bamba", "float32", {"hf_overrides": {"rope_theta": 50.0}}),
        ("qwen3_5", "float32", {"hf_overrides": {"rms_norm_eps": 0.1}}),
        ("bamba", "bfloat16", {"against": {"dtype": "float32"}}),
        ("bamba", "float32", {"against": {"dtype": "bfloat16"}}),
        ("bamba", "float32", {"against": {"tensor_parallel_size": 2}}),
        ("bamba", "float32", {"pipeline_parallel_size": 2}),
        ("bamba", "bfloat16", {"against": {"quantization": "fp8"}}),
        ("jamba", "bfloat16", {"quantization": "fp8"}),
        ("minimind", "bfloat16", {"quantization": "fp8"}),
        ("bart", "bfloat16", {"load_format": "dummy"}),
        ("granitemoehybrid", "float32", {"load_format": "dummy"}),
        ("mllama", "float32", {"load_format": "dummy"}),
    ],
    ids=str,
)
def test_other_flags(checkpoint, kind, dtype, arguments):
    assert_passes(run_verify(checkpoint(kind), dtype, **arguments))


@pytest.mark.slow
@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_quantised_checkpoint(checkpoint, tmp_path, key):
    folder, _ = write_fp8(checkpoint("llama"), tmp_path)
    edit_config(folder, ("quantization_config",), **{key: compressed_tensors()})
    report = run_verify(folder, "bfloat16")
    assert_passes(report)
    assert "in fp8" in report.engine
    assert report.reference.startswith("transformers")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"])
def test_qwens_other_forms(tmp_path, model_type):
    assert_passes(run_verify(delta_net.write_qwen(model_type, tmp_path), "float32"))


@pytest.mark.slow
@pytest.mark.slow
def test_the_host_tier_gets_a_check(checkpoint):
    report = run_verify(checkpoint("bamba"), "float32", kv_offloading_size=1 / 64)
    assert_passes(report)
    assert [check.verdict for check in report.checks if check.name == "host tier"] == ["match"]


def test_each_correction_to_a_config_is_named(tmp_path):
    zamba2 = dense.write("zamba2", tmp_path / "zamba2", use_long_context=True)
    nemotron = dense.write("nemotron", tmp_path / "nemotron")
    config = json.loads((nemotron / "config.json").read_text())
    removed = tuple(config.keys() & {"head_dim", "rope_parameters", "partial_rotary_factor"})
    edit_config(nemotron, removed, kv_channels=32, rope_percent=0.25)
    for folder, words in [
        (zamba2, ["use_long_context", "time_step_min"]),
        (nemotron, ["kv_channels", "rope_percent"]),
    ]:
        report = run_verify(folder, "float32")
        assert_passes(report)
        assert all(word in line for word, line in zip(words, report.corrections, strict=True))


@pytest.mark.slow
@pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED")
@pytest.mark.parametrize("name", published.NAMES)
def test_published_configs_shrunk(tmp_path, name):
    stored = Path(os.environ["STATELINE_SHARED"], "models", name, "config.json")
    text = json.dumps(published.shrink(json.loads(stored.read_text())))
    (tmp_path / "config.json").write_text(text)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(tmp_path, trust_remote_code=False), trust_remote_code=False
    )
    randomise(model)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)
    assert_passes(run_verify(tmp_path, "bfloat16"))


@pytest.fixture(scope="module")
def watched(checkpoint):
    """One verification's report, and how many other models were in memory as each one loaded."""
    loaded, others, load_reference = [], [], TransformersReference.load

    def note(model):
        others.append(sum(earlier() is not None for earlier in loaded))
        loaded.append(weakref.ref(model))
        return model

    with pytest.MonkeyPatch.context() as patch:
        plant(patch, note)
        patch.setattr(TransformersReference, "load", lambda *given: note(load_reference(*given)))
        return run_verify(checkpoint("bamba"), "float32", max_tokens=16), others


def test_the_cache_is_hit_and_drafts_are_verified(watched):
    report, _ = watched
    assert_passes(report)
    checks = {check.name: check for check in report.checks}
    # Either check is skipped, and not passed, unless the engine's own counters rose.
    assert (checks["cached"].verdict, checks["speculative"].verdict) == ("match", "match")


def test_only_one_model_is_in_memory_at_a_time(watched):
    _, others = watched
    assert others == [0] * 6  # four engines, and the reference twice
