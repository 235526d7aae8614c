"""Turns a tiny checkpoint into one in FP8, and into a float32 twin with the same numbers."""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from stateline.kernels.interface.fp8 import FP8
from stateline.layers.matrix import matrices_of
from stateline.layers.weight import weights_of
from tests.checkpoints import edit_config

# Written from the tensors' names, so that the engine's own choice of matrices is under test too.
_MATRIX = re.compile(r"proj|qkv|projector|fc[12]|\.w[123]\.|linear\.|adapter_list\.\d+\.0")
_NEVER = re.compile(r"conv1d|embed|norm|adapter_list\.\d+\.1")
FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}


def is_matrix(name, tensor):
    return tensor.dim() > 1 and bool(_MATRIX.search(name)) and not _NEVER.search(name)


def compressed_tensors(strategy="channel", ignore=("lm_head",), inputs=FLOAT8, **weights):
    group = {
        "targets": ["Linear"],
        "weights": {**FLOAT8, "strategy": strategy, **weights},
        "input_activations": inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def rounded(tensor, block):
    """The values, a scale for each block (None: the whole side), and their product."""
    rows, columns = (side or whole for side, whole in zip(block, tensor.shape[-2:], strict=True))
    padded = torch.nn.functional.pad(
        tensor, (0, -tensor.shape[-1] % columns, 0, -tensor.shape[-2] % rows)
    )
    scales = (
        padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).abs().amax((-1, -3)) / 448
    )
    each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    each = each[..., : tensor.shape[-2], : tensor.shape[-1]]
    values = (tensor / each).to(FP8)
    return values, scales, values.float() * each


def write_fp8(source, folder, config=None, block=(1, None), suffix="_scale", chosen=is_matrix):
    """Returns the FP8 checkpoint's folder, and its twin's."""
    tensors = load_file(source / "model.safetensors")
    quantized, twin = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        # With no config, the twin is that of `quantization="fp8"`, which leaves this matrix alone.
        if chosen(name, tensor) and (config or "kv_b_proj" not in name):
            quantized[name], scales, twin[name] = rounded(tensor, block)
            if block == (None, None):  # such checkpoints come with static scales for the inputs
                scales = scales.squeeze((-1, -2))
                quantized[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.1)
            quantized[name + suffix] = scales
    for kind, content in {"fp8": quantized, "twin": twin}.items():
        shutil.copytree(source, folder / kind)
        save_file(content, folder / kind / "model.safetensors", {"format": "pt"})
    return edit_config(folder / "fp8", quantization_config=config), folder / "twin"


def held_bytes(model):
    """Of every tensor that the weights really hold."""
    tensors = set()
    for weight in weights_of(model.decoder):
        tensors.update(getattr(weight, "tensors", {"weight": weight.data}).values())
        for part in getattr(weight, "_parts", {}).values():
            tensors.update(part.tensors.values())
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def layer_matrices(model):
    """Every matrix but the head, which FP8 leaves alone."""
    return [matrix for matrix in matrices_of(model.decoder) if matrix is not model.decoder.head]
