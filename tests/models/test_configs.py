"""What a config turns into, with no weights."""

import json

import pytest
import torch
from transformers import AutoConfig

from tests.internals import build, count_parameters, summary
from tests.models.configs import assert_refused, published

LLAMA = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
MAMBA2 = {"architectures": ["Mamba2ForCausalLM"], "num_hidden_layers": 1}
BAMBA = {"architectures": ["BambaForCausalLM"], "num_hidden_layers": 2, "attn_layer_indices": [1]}
NATIVE = {"d_model": 768, "n_layer": 1, "ssm_cfg": {"layer": "Mamba2"}}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def native(**options):
    return NATIVE | {"ssm_cfg": NATIVE["ssm_cfg"] | options}


# The parameters that transformers counts, and the length that each model is meant for.
PUBLISHED = {
    "bamba-9b": (9_780_235_392, 4096),
    "falcon-mamba-7b": (7_272_665_088, None),
    "granite-4.0-h-micro": (3_191_396_096, 131072),
    "granite-4.0-h-small": (32_207_337_984, 131072),
    "jamba-1.5-mini": (51_570_323_328, 262144),
    "llama-3.2-11b-vision": (10_642_941_475, 131072),
    "llama-3.2-11b-vision-instruct": (10_670_220_835, 131072),
    "mamba-codestral-7b": (7_285_403_648, None),
    "mamba2-2.7b": (2_702_599_680, None),
    "minimind-hybrid": (63_986_544, 32768),
    "minitron-4b": (4_190_509_056, 4096),
    "nemotron-3-nano-30b": (31_577_937_344 + 23 * 128, 262144),  # its routers' biases are buffers
    "nemotron-4-340b": (341_029_195_776, 4096),
    "nemotron-h-8b": (8_100_852_736, 8192),
    "nemotron-mini-4b": (4_190_509_056, 4096),
    "nemotron3-8b": (8_540_135_424, 4096),
    "qwen3-next-80b": (79_674_391_296, 262144),
    "qwen3.5-0.8b": (852_985_920, 262144),
    "qwen3.5-27b": (27_356_728_560, 262144),
    "qwen3.5-35b-a3b": (35_107_181_936, 262144),
    "zamba2-1.2b": (1_215_064_704, 4096),
    "zamba2-2.7b": (2_662_214_560, 4096),
    "zamba2-7b": (7_356_749_648, 4096),
}
LEGACY_ZAMBA2 = "zamba2-7b-legacy"


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_the_published_sizes(name):
    model = build(published(name), image_settings={})
    assert (count_parameters(model), model.max_length) == PUBLISHED[name]


def test_the_legacy_zamba2_config_is_refused():
    assert_refused(
        json.loads((published(LEGACY_ZAMBA2) / "config.json").read_text()), "legacy format"
    )


def test_no_published_config_is_left_out():
    names = {path.parent.name for path in published().glob("*/config.json")}
    assert names == {*PUBLISHED, LEGACY_ZAMBA2}


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("llama", {}),
        ("mamba2", {}),
        ("bamba", {"attn_layer_indices": [1]}),
        ("zamba2", {"use_mem_rope": True}),
        ("nemotron", {}),
        ("qwen3", {}),
        ("nemotron_h", {}),
        ("granitemoehybrid", {}),
        (
            "granitemoehybrid",
            {"layer_types": ["attention"] * 32, "position_embedding_type": "rope"},
        ),
    ],
)
def test_absent_keys_take_the_defaults_of_transformers(kind, given):
    spelled_out = AutoConfig.for_model(kind, **given).to_dict()
    assert summary({"model_type": kind, **given}) == summary(spelled_out)


def test_absent_native_keys_take_the_authors_defaults():
    decoder = build(NATIVE).decoder
    mixer = decoder.blocks[0].layer.config
    assert (mixer.heads, mixer.head_size, mixer.state_size, mixer.groups) == (24, 64, 128, 1)
    assert decoder.head is decoder.embedding
    assert decoder.vocab_size == 50280


def test_a_null_count_of_kv_heads_means_no_sharing():
    decoder = build(BAMBA | {"num_key_value_heads": None}).decoder
    assert decoder.blocks[2].layer.config.kv_heads == 32


@pytest.mark.parametrize(
    ("keys", "dtype", "state_dtype"),
    [
        ({}, None, None),
        ({"torch_dtype": "bfloat16", "mamba_ssm_dtype": "float32"}, torch.bfloat16, torch.float32),
        ({"dtype": "float16", "mamba_ssm_cache_dtype": "bfloat16"}, torch.float16, torch.bfloat16),
        ({"dtype": None, "torch_dtype": "float32"}, torch.float32, None),
    ],
)
def test_dtypes_are_read_in_both_spellings(keys, dtype, state_dtype):
    model = build(MAMBA2 | keys)
    assert (model.dtype, model.state_dtype) == (dtype, state_dtype)


OLD_ROPE = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 8.0}}
NEW_ROPE = {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 8.0}}


@pytest.mark.parametrize("stored", [OLD_ROPE, NEW_ROPE], ids=["old", "new"])
@pytest.mark.parametrize(
    ("overrides", "meaning"),
    [
        ({}, {}),
        ({"rope_theta": 90.0}, {"rope_theta": 90.0}),
        ({"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
        ({"rope_parameters": LINEAR}, {"rope_scaling": LINEAR}),
        ({"rope_scaling": None}, {"rope_scaling": None}),
    ],
)
def test_an_override_wins_in_either_spelling(stored, overrides, meaning):
    assert summary(LLAMA | stored, **overrides) == summary(LLAMA | OLD_ROPE | meaning)


def test_an_override_can_cut_a_hybrid_short():
    decoder = build(BAMBA, {"num_hidden_layers": 1}).decoder
    assert [type(block.layer).__name__ for block in decoder.blocks] == ["Mamba2Mixer", "GatedMLP"]


def test_a_mistyped_override_is_refused():
    assert_refused(LLAMA, "hf_overrides sets num_layers", {"num_layers": 2})


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    assert build(LLAMA, {"rope_scaling": yarn}).max_length == 8192


@pytest.mark.parametrize(
    ("config", "harmless"),
    [
        (LLAMA, {"sliding_window": None, "quantization_config": None, "rope_scaling": None}),
        (LLAMA, {"mlp_bias": None, "use_sliding_window": None}),
        (LLAMA, {"sliding_window": 128, "use_sliding_window": False}),
        (LLAMA, {"hidden_act": "swish", "pretraining_tp": 2, "attention_dropout": 0.1}),
        (MAMBA2, {"norm_before_gate": True, "chunk_size": 7, "time_step_min": 0.5}),
        (NATIVE, native(chunk_size=7, dt_min=0.5, d_ssm=1536)),
    ],
)
def test_keys_that_change_nothing_are_accepted(config, harmless):
    assert summary(config | harmless) == summary(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*BambaForCausalLM, .*Llama"),
        ({"architectures": ["LlamaModel"], "model_type": "llama"}, "doesn't run LlamaModel"),
        ({"model_type": "t5"}, "doesn't run t5"),
        ({}, "names no architecture"),
        (LLAMA | {"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        (MAMBA2 | {"hidden_act": "relu"}, 'hidden_act to "relu"'),
        (BAMBA | {"hidden_act": "relu"}, 'hidden_act to "relu"'),
        (LLAMA | {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual chunk attention"),
        (LLAMA | {"is_causal": False}, "bidirectional attention"),
        (LLAMA | {"quantization_config": {"quant_method": "quark"}}, "quark.*quantized"),
        (LLAMA | {"rope_scaling": {"type": "dynamic"}}, 'rope_scaling.type is "dynamic".*"yarn"'),
        (LLAMA | {"rope_scaling": {"factor": 2.0}}, "without a rope_type"),
        (LLAMA | {"rope_interleaved": True}, "interleaved RoPE"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial RoPE"),
        (BAMBA | {"partial_rotary_factor": 1.0}, "partial_rotary_factor"),
        (BAMBA | {"attn_rotary_emb": 128}, "attn_rotary_emb to 128.*other than 64"),
        (MAMBA2 | {"rms_norm": False}, "LayerNorm"),
        (NATIVE | {"attn_layer_idx": [0]}, "attn_layer_idx"),
        (NATIVE | {"d_intermediate": 1024}, "d_intermediate"),
        (native(D_has_hdim=True), "ssm_cfg.D_has_hdim"),
        (native(d_ssm=512), "ssm_cfg.d_ssm"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, message):
    assert_refused(config, message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": "LlamaForCausalLM"}, "architectures .* must be a list of names"),
        (LLAMA | {"hidden_size": "4096"}, 'hidden_size is "4096", but must be a positive integer'),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (LLAMA | {"vocab_size": True}, "vocab_size is true"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        (LLAMA | {"tie_word_embeddings": "false"}, "must be true or false"),
        ({"model_type": "kimi_linear", "norm_topk_prob": None}, "norm_topk_prob is null"),
        ({"model_type": "falcon_h1", "mamba_norm_before_gate": None}, "before_gate is null"),
        (LLAMA | {"rope_scaling": {"type": "yarn", "truncate": None}}, "scaling.truncate is null"),
        (LLAMA | {"torch_dtype": "int8"}, 'torch_dtype is "int8"'),
        (LLAMA | {"rope_scaling": "yarn"}, "must be an object"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        (LLAMA | {"rope_theta": 1}, "rope_theta is 1"),
        (LLAMA | {"head_dim": 15}, "would rotate 15"),
        (LLAMA | {"num_key_value_heads": 5}, r"\(32\) is not a multiple of num_key_value_heads"),
        (LLAMA | {"hidden_size": 100}, r"\(100\) is not a multiple of num_attention_heads"),
        (MAMBA2 | {"n_groups": 3}, "not a multiple of n_groups"),
        (MAMBA2 | {"head_dim": 32}, "128 Mamba heads of size 32"),
        (MAMBA2 | {"time_step_limit": [1.0, 0.5]}, "two numbers, the lower first"),
        (BAMBA | {"mamba_d_head": 32}, "128 Mamba heads of size 32"),
        (BAMBA | {"mamba_n_groups": 3}, "not a multiple of mamba_n_groups"),
        (BAMBA | {"attn_layer_indices": [-1]}, "attn_layer_indices is"),
        (native(headdim=100), "not a multiple of ssm_cfg.headdim"),
        (native(ngroups=5), "not a multiple of ssm_cfg.ngroups"),
    ],
)
def test_a_wrong_value_is_named(config, message):
    assert_refused(config, message)
