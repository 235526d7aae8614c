"""What the suite's LFM models and Falcon-H1 leave out: other options, defaults and refusals."""

import shutil
from math import prod
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from stateline.kernels.cpp import CppKernels
from stateline.layers import optimizations
from stateline.layers.weight import weights_of
from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import FAST_PATHS, assert_matches_oracle, make_llm, scored
from tests.families import families, lfm
from tests.models.configs import assert_refused
from tests.models.test_changed_layers import blocks_of
from tests.models.test_configs import build
from tests.oracle import load_oracle, oracle_logprobs

slow = pytest.mark.slow
needs_lfm3 = pytest.mark.skipif("lfm3" not in CONFIG_MAPPING, reason="transformers lacks LFM3")
CONVS = {"layer_types": ["conv"] * 32}


def check(folder, oracle_folder=None):
    results = make_llm(folder).generate(random_prompts(30), scored(4), use_tqdm=False)
    assert_matches_oracle(oracle_folder or folder, results)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (
            "falcon_h1",
            {
                "mamba_rms_norm": False,
                "mamba_d_ssm": None,
                "mamba_n_heads": 8,
                "mamba_proj_bias": False,
            },
        ),
        (
            "falcon_h1",
            {"mamba_norm_before_gate": True, "projectors_bias": False, "tie_word_embeddings": True},
        ),
        pytest.param("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 1}, marks=slow),
        pytest.param("lfm2", {"layer_types": ["conv", "conv"], "conv_bias": False}, marks=slow),
        pytest.param("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}, marks=slow),
        pytest.param(
            "lfm3",
            {"use_sandwich_norm": False, "use_attention_gate": False, "rope_parameters": None},
            marks=[slow, needs_lfm3],
        ),
    ],
    ids=str,
)
def test_other_options(tmp_path, kind, changes):
    check(families()[kind].write(tmp_path, **changes))


@pytest.fixture(scope="module")
def unbiased_falcon(tmp_path_factory):
    """As the published ones are. A bias would keep the two mixers from overlapping."""
    biases = ["attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"]
    changes = dict.fromkeys(biases, False) | {"num_hidden_layers": 3}
    return families()["falcon_h1"].write(tmp_path_factory.mktemp("falcon"), **changes)


@pytest.mark.parametrize("path", FAST_PATHS)
def test_falcon_h1s_mixers_overlap(unbiased_falcon, path):
    llm = make_llm(unbiased_falcon, path)
    results = llm.generate(random_prompts(30), scored(20), use_tqdm=False)
    assert_matches_oracle(unbiased_falcon, results)


def test_mixers_overlap_only_while_both_are_unchanged(unbiased_falcon, monkeypatch):
    def overlaps():
        with mock.patch.object(
            CppKernels, "start_beside", side_effect=lambda work: work
        ) as started:
            llm.generate(random_prompts(1), scored(1), use_tqdm=False)
        return started.call_count

    llm = make_llm(unbiased_falcon, enable_prefix_caching=False)
    assert overlaps() == 2
    with blocks_of(llm)[0].layer.second.register_forward_hook(lambda *_: None):
        assert overlaps() == 1
    monkeypatch.setenv(optimizations.SWITCH, "overlap")
    assert overlaps() == 0


def test_lfm2s_old_keys_win_and_its_theta_has_a_default(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("lfm2"), tmp_path / "model")
    old = {"full_attn_idxs": [1], "block_ff_dim": 80, "tie_embedding": True}
    new = {"intermediate_size": 999, "tie_word_embeddings": False}
    check(edit_config(folder, ("layer_types", "rope_parameters"), **old, **new), checkpoint("lfm2"))


def test_lfm2s_width_is_not_rounded_without_a_multiplier():
    model = build(
        {"model_type": "lfm2", "intermediate_size": 100, "block_ffn_dim_multiplier": None}
    )
    assert model.decoder.blocks[1].layer.inner == 66


@slow
@pytest.mark.parametrize("kind", ["lfm2_moe", "qwen3_moe", pytest.param("lfm3", marks=needs_lfm3)])
def test_tensors_load_under_the_names_of_transformers_modules(checkpoint, tmp_path, kind):
    tensors = load_oracle(checkpoint(kind)).state_dict()
    assert any(name.endswith(("experts.gate_up_proj", "g_proj.weight")) for name in tensors)
    save_file(
        {name: each.clone() for name, each in tensors.items()}, tmp_path / "model.safetensors"
    )
    shutil.copy(checkpoint(kind) / "config.json", tmp_path)
    check(tmp_path, checkpoint(kind))


@slow
@needs_lfm3
def test_what_stands_in_for_an_older_transformers_agrees_with_this_one(tmp_path):
    folder, token_ids = lfm.write_as_declared("lfm3", tmp_path), list(range(60))
    errors = lfm.own_oracle(folder, {}, token_ids) - oracle_logprobs(folder, token_ids)
    assert errors.abs().max() < 1e-4


@slow
@pytest.mark.parametrize(
    "kind",
    [
        "falcon_h1",
        "lfm2",
        "lfm2_moe",
        pytest.param("lfm3", marks=needs_lfm3),
        "mistral",
        "qwen2",
        "qwen3_moe",
    ],
)
def test_an_empty_config_has_transformers_sizes(kind):
    keys = {"layer_types": ["conv", "full_attention"] * 16} if kind == "lfm2_moe" else {}
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **keys))
    biases = [each for name, each in theirs.named_buffers() if name.endswith("expert_bias")]
    ours = build({"model_type": kind, **keys})
    assert sum(prod(weight.shape) for weight in weights_of(ours.decoder)) == sum(
        each.numel() for each in (*theirs.parameters(), *biases)
    )
    assert ours.max_length == theirs.config.max_position_embeddings


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        (
            "falcon_h1",
            {"ssm_multipliers": [1, 1]},
            "ssm_multipliers .* a list of 5 positive numbers",
        ),
        ("falcon_h1", {"mamba_use_mlp": False}, "mamba_use_mlp"),
        ("falcon_h1", {"attn_layer_indices": [1]}, "attn_layer_indices"),
        ("falcon_h1", {"attn_rotary_emb": 64}, "attn_rotary_emb"),
        ("falcon_h1", {"mamba_d_head": 64}, "128 Mamba heads of size 64"),
        ("lfm2", {"layer_types": ["sliding_attention"]}, "a layer is conv or full_attention"),
        ("lfm2", {"theta": 1e4}, "theta to 10000"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("lfm2_moe", {}, "layer_types is missing"),
        ("lfm2_moe", {**CONVS, "use_pos_enc": False}, "use_pos_enc"),
        ("lfm3", {"rope_theta": 1e4}, "rope_theta"),
        ("lfm3", {"rope_parameters": {"rope_theta": 1e4}}, "no section for full_attention"),
        (
            "lfm3",
            {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}},
            "proportional",
        ),
        ("lfm3", {"sliding_window": None}, "sliding_window is unset"),
    ],
)
def test_what_cannot_run_is_refused_by_name(kind, keys, message):
    assert_refused({"model_type": kind, **keys}, message)
