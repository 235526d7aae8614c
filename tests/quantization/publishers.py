"""Quantizes a model with a publisher's own package, and unpacks it with that package too.

    python -m tests.quantization.publishers PACKAGE MODEL FOLDER

For each of the package's schemes, FOLDER/<scheme> gets `packed`, the checkpoint, and `twin`, its
weights in float32. It is a program of its own, since these packages patch transformers.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import edit_config

SCHEMES = {
    "modelopt": ["fp8", "nvfp4", "mixed"],
    "compressed_tensors": ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "NVFP4A16", "MXFP4A16"],
    "auto_round": ["auto_gptq-4-sym", "auto_gptq-4-asym", "auto_gptq-8-sym", "auto_awq-4-asym"],
}


def modelopt(model, scheme, source, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG if scheme == "fp8" else mtq.W4A16_NVFP4_CFG)
    if scheme == "mixed":  # as NVIDIA publishes Qwen3.6 and Nemotron-3.5
        for pattern in ("*_attn.*proj", "*in_proj_qkv", "*in_proj_z", "*in_proj", "*out_proj"):
            for operand in ("weight", "input"):
                fp8 = {"num_bits": (4, 3), "axis": None}
                config["quant_cfg"].append(
                    {"quantizer_name": f"{pattern}.{operand}_quantizer", "cfg": fp8}
                )
    tokens = torch.randint(model.config.vocab_size, (4, 128), generator=torch.manual_seed(0))
    mtq.quantize(model, config, lambda model: model(tokens, use_cache=False))
    export_hf_checkpoint(model, export_dir=folder)

    def unpack(parts):
        weight, scale = parts["weight"], parts["weight_scale"]
        if weight.dtype != torch.uint8:
            return from_quantized_weight(weight, scale, "fp8", torch.float32)
        shape = torch.Size([*weight.shape[:-1], 2 * weight.shape[-1]])
        return NVFP4QTensor(shape, torch.float32, weight).dequantize(
            torch.float32, scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )

    return unpack


def compressed_tensors(model, scheme, source, folder):
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():  # round to nearest: the calibration is another package's
        if hasattr(layer, "weight_scale"):
            stored_scheme, weight, whole = layer.quantization_scheme, layer.weight, None
            if hasattr(layer, "weight_global_scale"):
                whole = layer.weight_global_scale.data = generate_gparam(*weight.aminmax())
            ranges = weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)
            scale, zeros = calculate_qparams(*ranges, stored_scheme.weights, whole)
            layer.weight_scale.data = scale
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    layout = json.loads((folder / "config.json").read_text())["quantization_config"]["format"]
    decompress = BaseCompressor.get_value_from_registry(layout).decompress

    def unpack(parts):
        if scheme != "NVFP4A16":
            return decompress(parts, stored_scheme)["weight"]
        # `decompress` would round these to bfloat16.
        (rows, half), whole = parts["weight_packed"].shape, parts["weight_global_scale"]
        values = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * half, torch.float32)
        scales = parts["weight_scale"].float()
        return dequantize(values, scales, args=stored_scheme.weights, global_scale=whole)

    return unpack


def auto_round(model, scheme, source, folder):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    layout, bits, symmetry = scheme.split("-")
    settings = {"bits": int(bits), "group_size": 64, "sym": symmetry == "sym"}
    rounding = AutoRound(
        model, AutoTokenizer.from_pretrained(source), iters=0, disable_opt_rtn=True, **settings
    )
    rounding.quantize_and_save(str(folder / "saved"), format=layout)
    for path in next((folder / "saved").rglob("config.json")).parent.iterdir():
        path.rename(folder / path.name)

    def unpack(parts):
        codes, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
        if layout == "auto_awq":
            return dequantize_gemm(codes, zeros, scales, 4, 64).T
        width = len(codes) * 32 // int(bits)
        layer = QuantLinear(int(bits), 64, width, codes.shape[1], bias=False)
        layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales
        return layer(torch.eye(width)).T

    return unpack


def write_twin(packed, twin, unpack):
    tensors = {}
    for path in packed.glob("*.safetensors"):
        tensors |= load_file(path)
    scales = [name for name in tensors if name.endswith((".weight_scale", ".scales"))]
    assert scales
    for layer in (name.rpartition(".")[0] for name in scales):
        own = [name for name in tensors if name.rpartition(".")[0] == layer]
        parts = {name.rpartition(".")[2]: tensors.pop(name) for name in own}
        tensors[f"{layer}.weight"] = unpack(parts).float().contiguous()
    twin.mkdir()
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    shutil.copy(packed / "config.json", twin)
    edit_config(twin, ("quantization_config",))


@torch.no_grad()
def main(package, source, folder):
    for scheme in SCHEMES[package]:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        packed = Path(folder, scheme, "packed")
        unpack = globals()[package](model, scheme, source, packed)
        write_twin(packed, packed.with_name("twin"), unpack)


if __name__ == "__main__":
    main(*sys.argv[1:])
