"""The options, spellings and files of Zamba2, Nemotron, Qwen3, Nemotron-H and Granite 4."""

import math
import shutil
from functools import partial

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file

from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches, make_llm, scored
from tests.families.dense import CONFIGS, write
from tests.internals import build
from tests.models.configs import assert_refused
from tests.oracle import forward_logprobs, load_oracle

GRANITE = "granitemoehybrid"


def assert_runs_like(oracle, folder):
    (result,) = make_llm(folder).generate(random_prompts(40), scored(10), use_tqdm=False)
    assert_matches(partial(forward_logprobs, oracle), result)


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


OPTIONS = {
    "zamba2": {
        "like 1.2B": {"num_mem_blocks": 1, "mamba_ngroups": 1},
        "like 2.7B": {"use_mem_rope": False, "use_shared_attention_adapter": False},
        "like 7B, with shared kv": {
            "use_shared_attention_adapter": False,
            "num_key_value_heads": 2,
        },
        "biases, silu, large epsilon": {
            "add_bias_linear": True,
            "hidden_act": "silu",
            "rms_norm_eps": 0.1,
        },
        "hybrid first": {"layers_block_type": ["hybrid", "mamba", "hybrid", "mamba"]},
    },
    "nemotron": {
        "biases, tied, large epsilon": {
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "norm_eps": 0.1,
        },
        "a quarter rotated": rope(partial_rotary_factor=0.25),
    },
    "qwen3": {
        "bias, tied, large epsilon": {
            "attention_bias": True,
            "tie_word_embeddings": True,
            "rms_norm_eps": 0.1,
        },
        "yarn": rope("yarn", factor=8.0, original_max_position_embeddings=256),
    },
    "nemotron_h": {
        "dense": {"hybrid_override_pattern": "M*-M-", "residual_in_fp32": True},
        "plain routing": {"n_group": 1, "topk_group": 1, "norm_topk_prob": False},
        "latent experts, biases": {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True},
        "dt limits, large epsilon": {"time_step_limit": (0.02, 0.05), "layer_norm_epsilon": 0.1},
    },
    GRANITE: {
        "dense, tied": {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "tie_word_embeddings": True,
        },
        "attention alone, with rope": {
            "layer_types": ["attention", "attention"],
            "position_embedding_type": "rope",
        },
        "biases": {"attention_bias": True, "mamba_proj_bias": True, "mamba_conv_bias": False},
    },
}


@pytest.mark.parametrize(
    ("kind", "option"), [(kind, option) for kind in OPTIONS for option in OPTIONS[kind]]
)
def test_config_options(tmp_path, kind, option):
    folder = write(kind, tmp_path, **OPTIONS[kind][option])
    assert_runs_like(load_oracle(folder), folder)


@pytest.mark.parametrize(
    ("kind", "removed", "added"),
    [
        ("zamba2", (), {"layers_block_type": CONFIGS["zamba2"]["layers_block_type"]}),
        ("nemotron", ("head_dim",), {"kv_channels": 32}),
        (
            "nemotron_h",
            ("layers_block_type", "head_dim"),
            {"hybrid_override_pattern": "M-*E", "attention_head_dim": 32},
        ),
        (GRANITE, (), {"layer_types": ["mamba", "attention"]}),
    ],
)
def test_published_spellings(checkpoint, tmp_path, kind, removed, added):
    shutil.copytree(checkpoint(kind), tmp_path, dirs_exist_ok=True)
    assert_runs_like(load_oracle(checkpoint(kind)), edit_config(tmp_path, removed, **added))


@pytest.mark.parametrize(
    "key",
    [
        "partial_rotary_factor",
        "rope_percent",
        "rope_percentage",
        "rotary_percent",
        "rotary_percentage",
    ],
)
def test_nemotrons_rotated_share_in_each_spelling(key):
    decoder = build({"model_type": "nemotron", key: 0.25}).decoder
    assert 2 * len(decoder.rope_angles.frequencies) == 128 // 4


def test_zamba2s_long_context_stretches_rope(tmp_path):
    theta = 10_000 * 8 ** (32 / 30)
    stretched = write("zamba2", tmp_path / "oracle", **rope(rope_theta=theta))
    folder = write("zamba2", tmp_path / "ours", use_long_context=True)
    assert_runs_like(load_oracle(stretched), folder)
    assert build({"model_type": "zamba2", "use_long_context": True}).max_length == 16384


@pytest.mark.parametrize("kind", ["zamba2", "nemotron"])
def test_a_pickled_state_dict(checkpoint, tmp_path, kind):
    """Minitron was published so. Zamba2's repeats each shared block for each of its uses."""
    oracle = load_oracle(checkpoint(kind))
    shutil.copy(checkpoint(kind) / "config.json", tmp_path)
    torch.save(oracle.state_dict(), tmp_path / "pytorch_model.bin")
    assert_runs_like(oracle, tmp_path)


def test_nemotron_hs_drafting_layers_are_skipped(checkpoint, tmp_path):
    folder = checkpoint("nemotron_h")
    shutil.copy(folder / "config.json", tmp_path)
    tensors = load_file(folder / "model.safetensors") | {"mtp.layers.0.norm.weight": torch.ones(64)}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_runs_like(load_oracle(folder), tmp_path)


@pytest.mark.parametrize("dummy_prefix", [True, False])
def test_nemotron_with_only_a_sentencepiece_file(tmp_path, dummy_prefix):
    """Its special ids are not Llama's, and its chat markers are user-defined symbols."""
    folder = write("nemotron", tmp_path, vocab_size=320, bos_token_id=2, eos_token_id=3)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a quick brown fox jumps over the lazy dog"] * 10),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=dummy_prefix,
            user_defined_symbols=["<extra_id_1>"],
            minloglevel=2,
            **{"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3},
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    llm, text = make_llm(folder, skip_tokenizer_init=False), "the naïve<extra_id_1>quick  fox\n"
    (result,) = llm.generate(text, scored(3), use_tqdm=False)
    assert result.prompt_token_ids == [pieces.bos_id(), *pieces.encode(text)]
    assert_matches(partial(forward_logprobs, load_oracle(folder)), result)


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("layers", [1, 2])
def test_dummy_weights_cut_short_give_finite_results(checkpoint, kind, layers):
    overrides = {"num_hidden_layers": layers}
    llm = make_llm(checkpoint(kind), load_format="dummy", hf_overrides=overrides)
    (result,) = llm.generate(random_prompts(20), scored(3), use_tqdm=False)
    assert math.isfinite(result.outputs[0].cumulative_logprob)

    blocks_to_a_layer = 1 if kind in ("zamba2", "nemotron_h") else 2
    assert len(build(checkpoint(kind), overrides).decoder.blocks) == layers * blocks_to_a_layer


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("zamba2", {"state_size": 64, "lora_rank": 128}, "legacy format.*state_size, lora_rank"),
        ("zamba2", {"mamba_headdim": 64}, "8 Mamba heads of size 64"),
        ("zamba2", {"attention_hidden_size": 2560}, "attention_hidden_size"),
        ("zamba2", {"use_shared_mlp_adapter": False}, "use_shared_mlp_adapter"),
        ("zamba2", {"hidden_act": "gelu_new"}, 'hidden_act is "gelu_new"'),
        ("zamba2", {"num_hidden_layers": 55}, "layers_block_type has only 54"),
        ("zamba2", {"layers_block_type": ["attention"]}, '"attention".*mamba or hybrid'),
        ("zamba2", {"use_mem_rope": True, "partial_rotary_factor": 0.5}, "partial RoPE"),
        (
            "zamba2",
            {"use_shared_attention_adapter": True, "num_key_value_heads": 8},
            "needs num_key_value_heads to equal",
        ),
        ("nemotron", {"hidden_act": "silu"}, 'hidden_act to "silu"'),
        ("qwen3", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial RoPE"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, 'hybrid_override_pattern is "MX"'),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ("nemotron_h", {"n_shared_experts": 2}, "n_shared_experts"),
        ("nemotron_h", {"n_group": 3}, "not a multiple of n_group"),
        ("nemotron_h", {"n_group": 8}, "fewer than two experts"),
        ("nemotron_h", {"topk_group": 2}, "above n_group"),
        ("nemotron_h", {"n_group": 4, "num_experts_per_tok": 3}, "above the 2 experts"),
        (GRANITE, {"position_embedding_type": "alibi"}, 'position_embedding_type is "alibi"'),
        (GRANITE, {"normalization_function": "layernorm"}, "normalization_function"),
        (GRANITE, {"num_local_experts": -1}, "num_local_experts is -1"),
        (GRANITE, {"num_experts_per_tok": 9}, "above num_local_experts"),
    ],
)
def test_what_cannot_run_is_refused_by_name(kind, keys, message):
    assert_refused({"model_type": kind, **keys}, message)
