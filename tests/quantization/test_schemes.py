"""What a `quantization_config` says, and the ways in which checkpoints store their scales."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import ModelLoadError
from stateline.models import build_model
from tests.engine.parity import make_llm
from tests.parallel.comparison import BUDGET, assert_same_as_whole
from tests.quantization.checkpoints import compressed_tensors, is_matrix, layer_matrices, write_fp8

LLAMA = {"model_type": "llama", "num_hidden_layers": 12}
FP8 = {"quant_method": "fp8"}


def plain_layers(quantization, model=LLAMA):
    matrices = layer_matrices(build_model(model, {"quantization_config": quantization}))
    names = {
        name for matrix in matrices for name in matrix.segments if name not in matrix.quantized
    }
    return {name.removeprefix("model.layers.").removesuffix(".weight") for name in names}


@pytest.mark.parametrize("key", ["ignored_layers", "modules_to_not_convert"])
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("model.layers.1.mlp.up_proj", {"1.mlp.up_proj"}),
        ("model.layers.1.mlp", {"1.mlp.gate_proj", "1.mlp.up_proj", "1.mlp.down_proj"}),
        ("k_proj", {f"{n}.self_attn.k_proj" for n in range(12)}),
        ("model.layers.*.mlp.up_proj", {f"{n}.mlp.up_proj" for n in range(12)}),
        ("model.layers.1.mlp.gate", set()),
        ("model.layers.1.mlp.gate.*", set()),
        (r".*\.1\.mlp\.gate.*", {"1.mlp.gate_proj"}),
    ],
)
def test_the_ways_to_ignore_a_layer(key, entry, expected):
    assert plain_layers(FP8 | {key: ["lm_head", entry]}) == expected


def test_a_glob_for_one_layer_spares_those_whose_numbers_begin_alike():
    plain = plain_layers({"quant_algo": "FP8", "exclude_modules": ["model.layers.1.*"]})
    assert {name.split(".")[0] for name in plain} == {"1"}


def test_targets_and_patterns():
    config = compressed_tensors(ignore=[r"re:.*\.10\.mlp\.up"])
    config["config_groups"]["group_0"]["targets"] = ["re:.*mlp.*", r"re:.*\.[qkv]_proj$"]
    assert plain_layers(config) == {"10.mlp.up_proj", *(f"{n}.self_attn.o_proj" for n in range(12))}


def test_a_list_may_use_a_checkpoints_other_names():
    config = FP8 | {"ignored_layers": ["model.vision_model", "model.multi_modal_projector"]}
    plain = plain_layers(config, {"model_type": "mllama"})
    assert {name.split(".")[0] for name in plain} == {"vision_model", "multi_modal_projector"}


@pytest.mark.parametrize(
    ("config", "quantized"),
    [(compressed_tensors(), True), (compressed_tensors(inputs=None), False)],
)
def test_a_checkpoint_of_weights_alone_keeps_its_inputs_in_16_bits(config, quantized):
    model = build_model(LLAMA | {"quantization_config": config}, {})
    assert {matrix.method.quantize_inputs for matrix in layer_matrices(model)} == {quantized}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        *(({"quant_method": m}, m) for m in ("bitsandbytes", "quark", "mxfp4")),
        ({"bits": 4}, "no quant_method"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128]}, "two positive integers"),
        (FP8 | {"ignored_layers": "lm_head"}, "a list of names"),
        (compressed_tensors(type="int", num_bits=3), "int3 weights"),
        (compressed_tensors(num_bits=4), "float4 weights"),
        (compressed_tensors(inputs={"type": "int", "num_bits": 8}), "int8 input activations"),
        (compressed_tensors(symmetric=False), "symmetric"),
        (compressed_tensors(ignore=["re:("]), "no pattern"),
        (compressed_tensors() | {"format": "mxfp8-quantized"}, "mxfp8"),
        (compressed_tensors() | {"config_groups": {}}, "no group"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bit"),
        ("fp8", "an object"),
    ],
)
def test_other_formats_are_refused_by_name(config, named):
    with pytest.raises(ModelLoadError, match=named):
        build_model(LLAMA | {"quantization_config": config}, {})


def rescale(folder, twin, change):
    """Replaces each weight's scales by `change` of them, in an FP8 checkpoint and in its twin."""
    quantized, plain = (load_file(each / "model.safetensors") for each in (folder, twin))
    for name in [name for name in plain if f"{name}_scale" in quantized]:
        scales = quantized[f"{name}_scale"] = change(quantized[f"{name}_scale"])
        plain[name] = quantized[name].float() * scales.float()
    for tensors, each in (quantized, folder), (plain, twin):
        save_file(tensors, each / "model.safetensors", {"format": "pt"})


def test_scales_may_be_stored_as_powers_of_two(checkpoint, tmp_path):
    config = FP8 | {"scale_fmt": "ue8m0", "weight_block_size": [1, 4096]}
    folder, twin = write_fp8(checkpoint("llama"), tmp_path, config)
    rescale(folder, twin, lambda scales: scales.to(torch.float8_e8m0fnu))
    assert_same_as_whole(make_llm(folder, **BUDGET), twin, tokens=3)


def test_a_stack_of_experts_may_have_one_scale(checkpoint, tmp_path, split_llm):
    def chosen(name, tensor):
        return is_matrix(name, tensor) and tensor.dim() == 3

    config = compressed_tensors("tensor")
    folder, twin = write_fp8(checkpoint("granitemoehybrid"), tmp_path, config, chosen=chosen)
    rescale(folder, twin, lambda scales: scales.mean().view(1))
    assert_same_as_whole(split_llm(folder, **BUDGET), twin, tokens=3)


def test_a_config_that_is_silent_about_fp8_can_be_overridden(checkpoint, tmp_path):
    """ModelOpt's checkpoints have a scale for each tensor, and say so in another file."""
    folder, twin = write_fp8(checkpoint("bamba"), tmp_path, block=(None, None))
    llm = make_llm(folder, hf_overrides={"quantization_config": FP8}, **BUDGET)
    assert_same_as_whole(llm, twin, tokens=3)
