"""The config options and stored layouts of MiniMind, Qwen3.5 and Qwen3-Next."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches, make_llm, scored
from tests.families.delta_net import QWEN, write_qwen
from tests.internals import build, summary
from tests.minimind import CONFIG as MINIMIND
from tests.minimind import minimind_logprobs, write_minimind
from tests.models.configs import assert_refused
from tests.oracle import oracle_logprobs

NEXT = {"model_type": "qwen3_next", "num_hidden_layers": 1}
NESTED = {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 8, "hidden_size": 64}}
MOE = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 1}


def check(folder, oracle=oracle_logprobs):
    (result,) = make_llm(folder).generate(random_prompts(70), scored(3), use_tqdm=False)
    assert_matches(partial(oracle, folder), result)


@pytest.mark.parametrize("kind", QWEN)
def test_absent_keys_take_the_defaults_of_transformers(kind):
    assert summary({"model_type": kind}) == summary(AutoConfig.for_model(kind).to_dict())


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {}},
        # Here the ramp would run past the last pair.
        {"rope_scaling": {"factor": 4, "beta_slow": 0.01, "attention_factor": 1.2}},
        {"tie_word_embeddings": False, "layer_types": ["linear"] * 3},
    ],
    ids=["default-yarn", "yarn", "untied-without-attention"],
)
def test_minimind_options(tmp_path, changes):
    check(write_minimind(tmp_path, **changes), minimind_logprobs)


def test_minimind_yarn_in_every_spelling():
    yarn, plain = summary(MINIMIND | {"rope_scaling": {}}), summary(MINIMIND)
    assert yarn != plain
    assert summary(MINIMIND | {"inference_rope_scaling": True}) == yarn
    assert summary(MINIMIND | {"rope_parameters": {"rope_type": "yarn"}}) == yarn
    assert summary(MINIMIND | {"rope_parameters": {"rope_type": "default"}}) == plain


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_moe", {}),
        ("qwen3_5_moe_text", {"linear_num_value_heads": 6}),
        ("qwen3_next", {"decoder_sparse_step": 2, "norm_topk_prob": False}),
    ],
)
def test_qwen_layouts_and_options(tmp_path, kind, changes):
    check(write_qwen(kind, tmp_path, **changes))


def test_qwen3_next_as_published(tmp_path):
    """The layers are given by an interval, RoPE by top-level keys, and there is an extra head."""
    write_qwen("qwen3_next", tmp_path)
    published = {"full_attention_interval": 2, "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    edit_config(tmp_path, remove=("layer_types", "rope_parameters"), **published)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": torch.ones(2, 2)}, path, {"format": "pt"})
    check(tmp_path)


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (MINIMIND, {"num_hidden_layers": 2}),
        (NESTED, {"num_hidden_layers": 2}),
        (NESTED, {"text_config": {"num_hidden_layers": 2}}),
    ],
)
def test_overrides_cut_a_model_short(config, overrides):
    decoder = build(config, overrides).decoder
    assert (len(decoder.blocks), decoder.embedding.shape[1]) == (4, 64)


@pytest.mark.parametrize("kind", ["minimind", "qwen3_5", "qwen3_next"])
def test_dummy_weights_give_finite_results(checkpoint, kind):
    llm = make_llm(checkpoint(kind), load_format="dummy")
    (result,) = llm.generate(random_prompts(20), scored(10), use_tqdm=False)
    assert -100 < result.outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize(
    ("config", "overrides", "named"),
    [
        (MINIMIND, {"use_moe": True}, "use_moe"),
        (MINIMIND, {"hidden_act": "gelu"}, "hidden_act"),
        (MINIMIND, {"rope_scaling": {"type": "linear"}}, "rope_scaling.type"),
        (MINIMIND, {"layer_types": ["sliding"] * 3}, "sliding"),
        (MINIMIND, {"num_hidden_layers": 4}, "only 3 layers"),
        (NEXT, {"layer_types": ["sliding_attention"]}, "sliding_attention"),
        (NEXT, {"linear_num_key_heads": 5}, "linear_num_key_heads"),
        (NEXT, {"num_experts": 4}, "num_experts_per_tok"),
        (NESTED, {"attn_output_gate": False}, "text_config.attn_output_gate"),
        (NESTED, {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (NESTED, {"text_config": {"num_layers": 2}}, "num_layers"),
        (MOE, {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (MOE, {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_refusals_name_the_key(config, overrides, named):
    assert_refused(config, named, overrides)
