"""The config options and stored layouts of OLMo-hybrid and Kimi-Linear."""

import shutil
from math import prod

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from stateline import ModelLoadError
from stateline.cache.layout import kv_token_bytes
from stateline.layers.weight import weights_of
from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families.olmo_and_kimi import write_kimi, write_olmo
from tests.internals import build, summary
from tests.models.configs import assert_refused
from tests.models.test_delta_net_models import check
from tests.parallel.threads import split_llm
from tests.verify.faults import run_verify

OLMO = {"model_type": "olmo_hybrid", "num_hidden_layers": 2}
KIMI = {"model_type": "kimi_linear", "num_hidden_layers": 2, "num_experts": 8}
KIMI_LAYERS = {"kda_layers": [1, 3], "full_attn_layers": [2]}


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path, {"format": "pt"})


@pytest.mark.parametrize(
    "config", [OLMO, OLMO | {"num_hidden_layers": None}, KIMI | {"num_hidden_layers": None}]
)
def test_absent_keys_take_the_defaults_of_transformers(config):
    config = {key: value for key, value in config.items() if value}
    assert summary(config) == summary(AutoConfig.for_model(**config).to_dict())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["olmo_hybrid", "kimi_linear"])
def test_the_default_sizes_have_the_parameters_of_transformers(kind):
    with torch.device("meta"):
        stored = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind)).state_dict()
    weights = weights_of(build({"model_type": kind}, {}).decoder)
    assert sum(prod(w.whole_shape) for w in weights) == sum(t.numel() for t in stored.values())


@pytest.mark.parametrize(("itemsizes", "each"), [({}, 1152), ({"kv": 1, "kv_scale": 2}, 580)])
def test_kimi_caches_only_its_latents(itemsizes, each):
    specs = build(KIMI, {"num_hidden_layers": 9}).decoder.memory_specs()
    assert kv_token_bytes(specs, {"model": 2, **itemsizes}) == 2 * each


@pytest.mark.slow
def test_olmo_with_rope_biases_and_a_plain_beta(tmp_path):
    changes = {"rope_parameters": {"rope_theta": 500.0}, "linear_allow_neg_eigval": False}
    kinds = ["full_attention", "linear_attention", "full_attention"]
    check(write_olmo(tmp_path, **changes, attention_bias=True, layer_types=kinds))


@pytest.mark.slow
def test_olmo_with_a_window_and_no_list_of_layers(tmp_path):
    write_olmo(tmp_path, layer_types=None)
    check(edit_config(tmp_path, remove=("layer_types",), sliding_window=16))


def test_olmo_as_published(tmp_path):
    """The three convolutions have their own sizes, and a top-level null turns RoPE off."""

    def cut_convolutions(tensors):
        for layer in (0, 2):
            names = [f"model.layers.{layer}.linear_attn.{part}_conv1d.weight" for part in "qkv"]
            parts = torch.cat([tensors[name] for name in names]).split([48, 48, 128])
            tensors |= {name: part.clone() for name, part in zip(names, parts, strict=True)}
        return {
            name.replace("input_layernorm", "attention_layer_norm"): tensor
            for name, tensor in tensors.items()
        }

    edit_tensors(write_olmo(tmp_path), cut_convolutions)
    check(edit_config(tmp_path, remove=("rope_parameters",), rope_theta=None))


@pytest.mark.parametrize(
    ("keys", "rotates"),
    [
        ({}, True),
        ({"rope_parameters": None}, False),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": None}}, False),
        ({"rope_parameters": None, "rope_theta": 500.0}, True),
        ({"rope_theta": None}, False),  # as the authors' converter writes it
    ],
)
def test_a_null_turns_olmos_rope_off(keys, rotates):
    for stored, overrides in (keys, {}), ({"rope_parameters": {"rope_theta": 9.0}}, keys):
        assert bool(build(OLMO | stored, overrides).decoder.rope_angles) == rotates


@pytest.mark.slow
def test_verify_keeps_transformers_from_giving_olmo_a_rope(tmp_path):
    report = run_verify(edit_config(write_olmo(tmp_path), rope_parameters=None), "float32")
    assert report.verdict == "match" and report.reference.startswith("transformers")


def test_a_convolution_that_lacks_a_channel_is_refused(tmp_path):
    name = "model.layers.0.linear_attn.v_conv1d.weight"
    edit_tensors(write_olmo(tmp_path), lambda tensors: tensors | {name: tensors[name][1:].clone()})
    with pytest.raises(ModelLoadError, match="misshapen"):
        make_llm(tmp_path)


def test_kimi_as_published(tmp_path):
    """The layers are listed from 1, and the dense one's MLP has that name."""
    write_kimi(
        tmp_path, num_expert_group=4, topk_group=2, moe_renormalize=False, num_shared_experts=2
    )
    edit_tensors(
        tmp_path,
        lambda tensors: {
            name.replace(".0.block_sparse_moe", ".0.mlp"): t for name, t in tensors.items()
        },
    )
    sizes = {"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
    saved_only = ("layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim")
    published = {"linear_attn_config": KIMI_LAYERS | sizes, "first_k_dense_replace": 1}
    check(edit_config(tmp_path, remove=saved_only, **published, mla_use_nope=True, head_dim=72))
    assert len(build(KIMI | published, {"num_hidden_layers": 2}).decoder.blocks) == 4


def test_kimis_decay_rates_may_be_stored_flat(checkpoint, tmp_path):
    """As vLLM holds them. Two ranks each take their own heads'."""
    source = checkpoint("kimi_linear")
    edit_tensors(
        folder := shutil.copytree(source, tmp_path / "flat"),
        lambda tensors: {
            name: it.flatten() if name.endswith("A_log") else it for name, it in tensors.items()
        },
    )
    results = split_llm(folder).generate(random_prompts(9), scored(2), use_tqdm=False)
    assert_matches_oracle(source, results)


@pytest.mark.slow
def test_kimi_with_decays_as_strong_as_its_initialisations(tmp_path):
    """A channel can then lose all but e to the -16 in a token."""

    def strengthen(tensors):
        for name, tensor in tensors.items():
            if name.endswith("A_log"):
                tensor.fill_(2.77)
            elif name.endswith("dt_bias"):
                tensor[::2] += 4
        return tensors

    edit_tensors(write_kimi(tmp_path), strengthen)
    check(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["olmo_hybrid", "kimi_linear"])
def test_dummy_weights_give_finite_results(checkpoint, kind):
    llm = make_llm(checkpoint(kind), load_format="dummy")
    (result,) = llm.generate(random_prompts(20), scored(10), use_tqdm=False)
    assert -100 < result.outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (OLMO | {"clip_qkv": 8.0}, "clip_qkv"),
        (OLMO | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (OLMO | {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        (KIMI | {"mla_use_nope": False}, "mla_use_nope"),
        (KIMI | {"logit_scale": 0.5}, "logit_scale"),
        (KIMI | {"q_lora_rank": 64}, "q_lora_rank"),
        (KIMI | {"num_key_value_heads": 4}, "num_key_value_heads"),
        (KIMI | {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        (
            KIMI | {"num_expert_group": 2, "topk_group": 2, "use_grouped_topk": False},
            "use_grouped_topk",
        ),
        (KIMI | {"num_experts_per_token": 9}, "num_experts_per_token"),
        (KIMI | {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        (KIMI | {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        (KIMI | {"linear_attn_config": {"kda_layers": [0, 1]}}, "counting from 1"),
        (KIMI | {"linear_attn_config": KIMI_LAYERS, "num_hidden_layers": 4}, "for 4"),
    ],
)
def test_refusals_name_the_key(config, named):
    assert_refused(config, named)
