"""The configs of Mamba, Falcon-Mamba and Jamba, beyond the one of each that the suite runs."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.checkpoints import TWIN, edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families.mamba1 import CONFIGS, write
from tests.internals import summary
from tests.models.configs import assert_refused

JAMBA = {"model_type": "jamba"}
NATIVE = {"d_model": 768, "n_layer": 24, "vocab_size": 50277, "ssm_cfg": {}}  # mamba-130m


def check_against_oracle(folder):
    results = make_llm(folder).generate(random_prompts(19), scored(10), use_tqdm=False)
    assert_matches_oracle(folder, results)


@pytest.mark.parametrize("kind", CONFIGS)
def test_absent_keys_take_the_defaults_of_transformers(kind):
    assert summary({"model_type": kind}) == summary(AutoConfig.for_model(kind).to_dict())


def test_the_native_format_has_the_same_defaults_and_can_be_cut_short():
    assert summary(NATIVE, num_hidden_layers=2) == summary(
        {"model_type": "mamba", "num_hidden_layers": 2}
    )


def test_a_native_checkpoint_with_every_option_changed(tmp_path):
    options = {"state_size": 6, "conv_kernel": 3, "expand": 3, "time_step_rank": 5}
    twin = write("mamba", tmp_path / TWIN, **options, use_bias=True, use_conv_bias=False)
    tensors = load_file(twin / "model.safetensors")
    embedding = tensors.pop("backbone.embeddings.weight")
    tensors |= {"backbone.embedding.weight": embedding, "lm_head.weight": embedding}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    ssm = {"d_state": 6, "d_conv": 3, "expand": 3, "dt_rank": 5, "bias": True, "conv_bias": False}
    config = {"d_model": 64, "n_layer": 2, "vocab_size": 251, "ssm_cfg": ssm}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_against_oracle(tmp_path)
    check_against_oracle(twin)


def test_falcon_ignores_its_wrong_expansion_factor(tmp_path):
    check_against_oracle(edit_config(write("falcon_mamba", tmp_path), expand=16))


def test_jamba_without_experts(tmp_path):
    options = {"mamba_proj_bias": True, "mamba_conv_bias": False, "tie_word_embeddings": True}
    check_against_oracle(write("jamba", tmp_path, num_experts=1, **options))


@pytest.mark.parametrize("kind", CONFIGS)
def test_dummy_weights_give_finite_results(checkpoint, kind):
    llm = make_llm(checkpoint(kind), load_format="dummy")
    (result,) = llm.generate(random_prompts(20), scored(10), use_tqdm=False)
    logprobs = [entry.logprob for step in result.outputs[0].logprobs for entry in step.values()]
    assert torch.tensor(logprobs).isfinite().all()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba", "hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "falcon_mamba", "time_step_rank": "full"}, "time_step_rank"),
        (NATIVE | {"rms_norm": False}, "rms_norm"),
        (NATIVE | {"d_intermediate": 64}, "d_intermediate"),
        (NATIVE | {"attn_layer_idx": [1]}, "attn_layer_idx"),
        (NATIVE | {"ssm_cfg": {"layer": "Mamba3"}}, "ssm_cfg.layer"),
        (JAMBA | {"attn_layer_offset": 8}, "attn_layer_offset"),
        (JAMBA | {"num_experts_per_tok": 17}, "num_experts_per_tok"),
    ],
)
def test_what_cannot_run_is_refused_by_name(config, named):
    assert_refused(config, named)
