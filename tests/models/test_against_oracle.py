"""Each architecture and config option, from the files to log-probabilities, in float32."""

import random
import shutil

import pytest
import torch
from torch.nn.functional import silu

from stateline import LLM, SamplingParams
from tests.checkpoints import NATIVE, VOCAB_SIZE, edit_config, write_checkpoint
from tests.oracle import forward_logprobs, load_oracle, mamba2_mixers, oracle_logprobs

TOLERANCE = 1e-3
PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=150)


def run(model):
    """The prompt with a greedy continuation, and the top log-probabilities after each token."""
    llm = LLM(str(model), dtype="float32", skip_tokenizer_init=True, max_model_len=256)
    params = SamplingParams(
        temperature=0, max_tokens=10, ignore_eos=True, logprobs=5, prompt_logprobs=5
    )
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    (answer,) = result.outputs
    return [*PROMPT, *answer.token_ids], [*result.prompt_logprobs[1:], *answer.logprobs]


def largest_error(ours, expected):
    errors = [
        entry.logprob - row[token]
        for top, row in zip(ours, expected[:-1], strict=True)
        for token, entry in top.items()
    ]
    return torch.stack(errors).abs().max().item()


def assert_matches_oracle(model):
    tokens, ours = run(model)
    assert largest_error(ours, oracle_logprobs(model, tokens)) < TOLERANCE


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


STRETCH = {"factor": 8.0, "original_max_position_embeddings": 256}
LLAMA3 = {**STRETCH, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
MAMBA_BIASES = {"use_bias": True, "use_conv_bias": False}
DT_LIMITS = {"time_step_limit": (0.02, 0.05)}

OPTIONS = {
    "llama": {
        "plain": {},
        "explicit head size": {"head_dim": 32},
        "no shared kv": {"num_key_value_heads": 4},
        "one kv head": {"num_key_value_heads": 1},
        "attention bias": {"attention_bias": True},
        "mlp bias": {"mlp_bias": True},
        "tied, large epsilon": {**TIED, "rms_norm_eps": 0.1},
        "linear rope": rope("linear", factor=3.0),
        "llama3 rope": rope("llama3", **LLAMA3),
        "yarn": rope("yarn", **STRETCH),
        "tuned yarn": rope("yarn", **STRETCH, beta_fast=8.0, beta_slow=2.0, attention_factor=0.8),
        "untruncated yarn": rope("yarn", **STRETCH, truncate=False, mscale=2.0, mscale_all_dim=0.5),
    },
    "mamba2": {
        "plain": {},
        "one group": {"n_groups": 1},
        "a group for each head": {"n_groups": 8},
        "biases": MAMBA_BIASES,
        "narrow": {"expand": 1, "num_heads": 4, "state_size": 16, "conv_kernel": 3},
        "tied, large epsilon": {**TIED, "layer_norm_epsilon": 0.1, "residual_in_fp32": False},
        "dt limits": DT_LIMITS,
        "norm_before_gate, as Codestral claims": {"norm_before_gate": True},
    },
    NATIVE: {
        "plain": {},
        "untied, with options": {
            **MAMBA_BIASES,
            **DT_LIMITS,
            "tie_word_embeddings": False,
            "conv_kernel": 2,
            "expand": 4,
            "head_dim": 32,
        },
    },
    "bamba": {
        "plain": {},
        "attention first and last": {"attn_layer_indices": [0, 2]},
        "no attention": {"attn_layer_indices": None},
        "explicit head size": {"head_dim": 32},
        "biases": {**BIASES, "mamba_proj_bias": True, "mamba_conv_bias": False},
        "tied, large epsilon, dt limits": {**TIED, **DT_LIMITS, "rms_norm_eps": 0.1},
        "whole-head rope": rope("default", partial_rotary_factor=1.0),
        "yarn": rope("yarn", **STRETCH),
    },
}


@pytest.mark.parametrize(
    ("kind", "option"), [(kind, option) for kind in OPTIONS for option in OPTIONS[kind]]
)
def test_config_options(tmp_path, kind, option):
    assert_matches_oracle(write_checkpoint(kind, tmp_path, **OPTIONS[kind][option]))


@pytest.mark.parametrize(
    ("kind", "removed", "added"),
    [
        ("llama", "rope_parameters", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        (
            "llama",
            "rope_parameters",
            {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        ),
        ("bamba", "rope_parameters", {"rope_theta": 500.0, "mamba_d_head": "auto"}),
        ("mamba2", "time_step_limit", {"time_step_limit": [0.0, float("inf")]}),
    ],
)
def test_published_spellings(checkpoint, tmp_path, kind, removed, added):
    shutil.copytree(checkpoint(kind), tmp_path, dirs_exist_ok=True)
    assert_matches_oracle(edit_config(tmp_path, (removed,), **added))


def test_neighbouring_heads_share_a_group_and_each_group_has_its_own_norm(tmp_path):
    folder = write_checkpoint("mamba2", tmp_path, expand=4, num_heads=16, n_groups=4)
    tokens, ours = run(folder)
    oracle = load_oracle(folder)
    assert largest_error(ours, forward_logprobs(oracle, tokens)) < TOLERANCE

    # The checkpoint must be able to tell the right norm from one over the full width.
    for mixer in mamba2_mixers(oracle):
        mixer.norm.groups = 1
    assert largest_error(ours, forward_logprobs(oracle, tokens)) > 100 * TOLERANCE


def native_with(folder, **options):
    write_checkpoint(NATIVE, folder)
    sizes = {"layer": "Mamba2", "d_state": 32, "headdim": 16, "ngroups": 2}
    return edit_config(folder, ssm_cfg=sizes | options)


def assert_matches_oracle_with_norm(folder, gated_norm):
    """For the options that transformers lacks: `gated_norm(norm, x, gate)` replaces its norm."""
    oracle = load_oracle(folder)
    for mixer in mamba2_mixers(oracle):
        mixer.norm.register_forward_hook(lambda norm, inputs, _: gated_norm(norm, *inputs))
    tokens, ours = run(folder)
    assert largest_error(ours, forward_logprobs(oracle, tokens)) < TOLERANCE


def test_native_norm_before_gate(tmp_path):
    assert_matches_oracle_with_norm(
        native_with(tmp_path, norm_before_gate=True),
        lambda norm, x, gate: norm.weight * norm.normalise(x) * silu(gate),
    )


def test_native_gate_without_a_norm(tmp_path):
    folder = native_with(tmp_path, rmsnorm=False)
    tensors = torch.load(folder / "pytorch_model.bin")
    kept = {name: tensor for name, tensor in tensors.items() if ".mixer.norm." not in name}
    torch.save(kept, folder / "pytorch_model.bin")
    assert_matches_oracle_with_norm(folder, lambda norm, x, gate: x * silu(gate))
