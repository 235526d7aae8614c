"""Writes a tiny checkpoint in each family's layout, and a float32 twin with the same numbers.

Nothing here uses the engine's code. test_publishers.py holds the readers to the real writers.
"""

import json
import re
import shutil
from typing import NamedTuple
from zlib import crc32

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tests.checkpoints import edit_config
from tests.quantization.checkpoints import FLOAT8, is_matrix, rounded

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def words(codes, bits):
    """Pack the last dimension into int32, the first code lowest."""
    each = 32 // bits
    grouped = pad(codes.long(), (0, -codes.shape[-1] % each)).unflatten(-1, (-1, each))
    return (grouped << torch.arange(each) * bits).sum(-1).to(torch.int32).contiguous()


def largest_by_group(values, groups):
    start = values.new_full((*values.shape[:-1], int(groups.max()) + 1), 1e-6)
    return start.scatter_reduce(-1, groups.expand_as(values), values, "amax")


class Integers(NamedTuple):
    """`order` gives the seed of a matrix's activation order from its name, or None."""

    bits: int = 4
    group: int | None = 32
    symmetric: bool = True
    order: object = None

    def rounded(self, name, tensor):
        """Returns the codes, the scales, the zero points, each column's group and the values."""
        width, most = tensor.shape[-1], 2**self.bits - 1
        groups = torch.arange(width) // (self.group or width)
        if self.order and (seed := self.order(name)):
            generator = torch.Generator().manual_seed(crc32(seed.encode()))
            groups = groups[torch.randperm(width, generator=generator)]
        high, low = largest_by_group(tensor, groups), largest_by_group(-tensor, groups)
        if self.symmetric:
            high = low = torch.maximum(high, low)
        scales = ((high + low) / most).half().float()
        zeros = torch.full_like(low, 2 ** (self.bits - 1)) if self.symmetric else low / scales
        zeros = zeros.round().clamp(0, most)
        codes = (tensor / scales[..., groups] + zeros[..., groups]).round().clamp(0, most)
        values = (codes - zeros[..., groups]) * scales[..., groups]
        return codes, scales.half(), zeros, groups.int(), values

    def gptq(self, name, tensor, version=1):
        codes, scales, zeros, groups, values = self.rounded(name, tensor)
        ones = words(torch.ones(32 // self.bits), self.bits)
        parts = {
            "qweight": words(codes, self.bits).T,
            "qzeros": words(zeros.T, self.bits) - ones * (version == 1),
            "scales": scales.T,
            "g_idx": groups,
        }
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values

    def gptq_v2(self, name, tensor):
        return self.gptq(name, tensor, version=2)

    def awq(self, name, tensor):
        def interleaved(codes):
            return words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

        codes, scales, zeros, _, values = self.rounded(name, tensor)
        parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values

    def compressed(self, name, tensor):
        codes, scales, zeros, groups, values = self.rounded(name, tensor)
        parts = {"packed": words(codes, self.bits), "scale": scales}
        parts["shape"] = torch.tensor(tensor.shape)
        parts |= {} if self.symmetric else {"zero_point": words(zeros.mT, self.bits).mT}
        parts |= {"g_idx": groups} if self.order else {}
        return {f"{name}_{key}": part for key, part in parts.items()}, values

    def compressed_unpacked(self, name, tensor):
        codes, scales, zeros, _, values = self.rounded(name, tensor)
        codes, zeros = ((each - 2 ** (self.bits - 1)).to(torch.int8) for each in (codes, zeros))
        return {name: codes, f"{name}_scale": scales, f"{name}_zero_point": zeros}, values

    def gptq_config(self, **more):
        settings = {"bits": self.bits, "group_size": self.group or -1, "sym": self.symmetric}
        return {"quant_method": "gptq", "desc_act": bool(self.order), **settings, **more}

    def awq_config(self, **more):
        settings = {"bits": 4, "group_size": self.group, "zero_point": not self.symmetric}
        return {"quant_method": "awq", "version": "GEMM", **settings, **more}

    @property
    def weights(self):
        """As compressed-tensors describes them."""
        return {
            "type": "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "strategy": "group" if self.group else "channel",
            "group_size": self.group,
            "actorder": "group" if self.order else None,
        }


def by_layer(name):
    """An activation order that projections of one input share, as they do in real checkpoints."""
    return name.rsplit(".", 2)[0]


def fp4(tensor, scales):
    """Returns the bytes and the values, given each column's scale."""
    nearest = ((tensor / scales).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (nearest + 8 * (tensor < 0)).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2], E2M1[nearest] * tensor.sign() * scales


def nvfp4(tensor):
    groups, whole = torch.arange(tensor.shape[-1]) // 16, tensor.abs().max() / (6 * 448)
    scales = (largest_by_group(tensor.abs(), groups) / 6 / whole).to(torch.float8_e4m3fn)
    return *fp4(tensor, scales.float()[..., groups] * whole), scales, whole


def modelopt_nvfp4(name, tensor):
    codes, values, scales, whole = nvfp4(tensor)
    unused = {name.removesuffix("weight") + "input_scale": torch.tensor(0.1)}
    return {name: codes, f"{name}_scale": scales, f"{name}_scale_2": whole, **unused}, values


def compressed_nvfp4(name, tensor):
    codes, values, scales, whole = nvfp4(tensor)
    parts = {"packed": codes, "scale": scales, "global_scale": 1 / whole.view(1)}
    unused = {name.removesuffix("weight") + "input_global_scale": torch.ones(1)}
    return {f"{name}_{key}": part for key, part in parts.items()} | unused, values


def compressed_mxfp4(name, tensor):
    groups = torch.arange(tensor.shape[-1]) // 32
    exponents = (largest_by_group(tensor.abs(), groups) / 6).log2().ceil()
    codes, values = fp4(tensor, exponents.exp2()[..., groups])
    return {f"{name}_packed": codes, f"{name}_scale": (exponents + 127).to(torch.uint8)}, values


def fp8(name, tensor):
    codes, scale, values = rounded(tensor, (None, None))
    return {name: codes, f"{name}_scale": scale.squeeze((-1, -2))}, values


def compressed_config(layout, weights, *others, ignore=("lm_head",)):
    """Each of `others` is a list of targets and their `weights`."""
    groups = [
        {"targets": list(each), "weights": of} for each, of in [(["Linear"], weights), *others]
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(ignore),
    }


def modelopt_config(algorithm, **more):
    """The content of hf_quant_config.json."""
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **more}}


def by_pattern(default, patterns):
    """Pack each matrix in the way of the first pattern that is found in its name. None: plain."""

    def pack(name, tensor):
        found = next((of for pattern, of in patterns.items() if re.search(pattern, name)), default)
        return found and found(name, tensor)

    return pack


def with_head(name, tensor):
    return is_matrix(name, tensor) or name.endswith("lm_head.weight")


def write(source, folder, config, pack, chosen=is_matrix):
    """Returns the quantized checkpoint's folder, and its twin's. `pack` may return None."""
    twin, quantized = load_file(source / "model.safetensors"), {}
    for name, tensor in list(twin.items()):
        packed = pack(name, tensor) if chosen(name, tensor) else None
        parts, twin[name] = packed or ({name: tensor}, tensor)
        quantized |= parts
    for kind, content in {"packed": quantized, "twin": twin}.items():
        shutil.copytree(source, folder / kind)
        content = {name: tensor.contiguous() for name, tensor in content.items()}
        save_file(content, folder / kind / "model.safetensors", {"format": "pt"})
    if "producer" in config:
        (folder / "packed" / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        edit_config(folder / "packed", quantization_config=config)
    return folder / "packed", folder / "twin"


NVFP4_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
FP8_WEIGHTS = {**FLOAT8, "strategy": "tensor"}


def _gptq(scheme, version=1):
    layout, pack = ("gptq", scheme.gptq) if version == 1 else ("gptq_v2", scheme.gptq_v2)
    return scheme.gptq_config(checkpoint_format=layout, lm_head=True), pack, with_head


def _compressed(layout, weights, pack):
    return compressed_config(f"{layout}-quantized", weights, ignore=()), pack, with_head


def _packed(scheme):
    return _compressed("pack", scheme.weights, scheme.compressed)


_UNEVEN, _W8 = Integers(symmetric=False), Integers(8, None)
# The last three arguments of `write`. The groups don't divide every matrix, and two ranks cut some.
FORMATS = {
    "modelopt fp8": (modelopt_config("FP8", exclude_modules=["mtp*"]), fp8, with_head),
    "modelopt nvfp4": (
        modelopt_config("NVFP4", exclude_modules=["mtp*"]),
        modelopt_nvfp4,
        with_head,
    ),
    "compressed int4": _packed(Integers(group=64)),
    "compressed int4 zeros": _packed(Integers(group=48, symmetric=False)),
    "compressed int4 order": _packed(Integers(order=by_layer)),
    "compressed int8 zeros": _packed(Integers(8, None, symmetric=False)),
    "compressed w8a8": _compressed("int", _W8.weights, _W8.compressed_unpacked),
    "compressed nvfp4": _compressed("nvfp4-pack", NVFP4_WEIGHTS, compressed_nvfp4),
    "compressed mxfp4": _compressed("mxfp4-pack", MXFP4_WEIGHTS, compressed_mxfp4),
    "gptq": _gptq(Integers()),
    "gptq order": _gptq(Integers(symmetric=False, order=by_layer)),
    "gptq v2 rows": _gptq(Integers(group=None, symmetric=False), version=2),
    "gptq int8": _gptq(Integers(8, 64, symmetric=False)),
    "awq": (_UNEVEN.awq_config(), _UNEVEN.awq, is_matrix),
}
