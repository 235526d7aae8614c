"""A format that exists in this file alone runs dense layers, experts and the head."""

import shutil
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import InvalidArgumentError
from stateline.config.engine import QUANT_FORMATS
from stateline.layers.matrix import ExpertMatrices, HeadMatrix, Matrix, matrices_of
from stateline.quantization.fp8 import Fp8Config
from stateline.quantization.quant_config import QuantConfig
from stateline.quantization.quant_method import QuantMethod, TensorSpec
from tests.checkpoints import edit_config
from tests.engine.parity import make_llm
from tests.internals import engine_of, worker_of
from tests.parallel.comparison import BUDGET, PROMPTS, assert_same_as_whole
from tests.quantization.checkpoints import is_matrix, rounded


@dataclass(frozen=True)
class Int8Method(QuantMethod):
    name = "int8"

    def declare(self, shape, dtype):
        scales = TensorSpec((*shape[:-1], 1), torch.float32)
        return {"weight": TensorSpec(shape, torch.int8), "scales": scales}

    def shard_tensors(self, stored, columns):
        return stored | {"weight": stored["weight"][..., columns.start : columns.stop]}

    def quantize(self, values, group):
        scales = group.all_gather(values.abs().amax(-1, keepdim=True)).amax(-1, keepdim=True) / 127
        return {"weight": (values / scales).round().to(torch.int8), "scales": scales}

    def dequantize(self, tensors, dtype):
        return (tensors["weight"] * tensors["scales"]).to(dtype)

    def apply(self, tensors, x, bias, context):
        return context.kernels.linear(x, self.dequantize(tensors, x.dtype), bias)


class Int8Config(QuantConfig):
    """As in GPTQ, a matrix is stored transposed, and under another name."""

    description = "int8"
    online_method = Int8Method()

    @classmethod
    def read(cls, section):
        return cls() if section.get("quant_method") == "int8" else None

    def method_for(self, layer_names):
        return Int8Method()

    def group_tensors(self, stored, source):
        tensors = {tensor.name: tensor for tensor in stored}
        for layer in [name.removesuffix(".codes") for name in tensors if name.endswith(".codes")]:
            codes, scales = tensors.pop(f"{layer}.codes"), tensors.pop(f"{layer}.scales")
            tensors[layer] = replace(
                codes,
                name=f"{layer}.weight",
                shape=codes.shape[::-1],
                read=lambda codes=codes: codes.read().T,
                method=Int8Method(),
                extras={"scales": scales.read},
            )
        # Some layers may be in FP8, as in a mixed-precision checkpoint.
        return Fp8Config(None, None).group_tensors(list(tensors.values()), source)


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(QUANT_FORMATS, "int8", f"{__name__}:Int8Config")


def write_int8(source, folder, in_fp8=(), plain=()):
    """Returns the int8 checkpoint's folder, and that of a float32 twin with the same numbers."""
    twin, quantized = load_file(source / "model.safetensors"), {}
    for name, tensor in list(twin.items()):
        layer = name.removesuffix(".weight")
        if layer.endswith(plain) or not (is_matrix(name, tensor) or layer == "lm_head"):
            quantized[name] = tensor
        elif layer.endswith(in_fp8):
            quantized[name], quantized[f"{name}_scale"], twin[name] = rounded(tensor, (1, None))
        else:
            scales = quantized[f"{layer}.scales"] = tensor.abs().amax(1, keepdim=True) / 127
            codes = (tensor / scales).round()
            quantized[f"{layer}.codes"] = codes.to(torch.int8).T.contiguous()
            twin[name] = codes * scales
    for kind, content in {"int8": quantized, "twin": twin}.items():
        shutil.copytree(source, folder / kind)
        save_file(content, folder / kind / "model.safetensors", {"format": "pt"})
    config = {"quant_method": "int8"}
    return edit_config(folder / "int8", quantization_config=config), folder / "twin"


@pytest.mark.parametrize("online", [False, True], ids=["stored", "online"])
def test_every_kind_of_matrix_on_one_and_two_ranks(checkpoint, tmp_path, split_llm, online):
    source = checkpoint("qwen3_next")
    folder, twin = write_int8(source, tmp_path, plain=("lm_head",) if online else ())
    folder, more = (source, {"quantization": "int8"}) if online else (folder, {})
    whole, split = make_llm(folder, **BUDGET | more), split_llm(folder, **BUDGET | more)
    for worker in (worker_of(whole), *engine_of(split).executor.workers):
        matrices = matrices_of(worker.model.decoder)
        for matrix in matrices:
            assert matrix.nbytes(torch.float32) == sum(t.nbytes for t in matrix.tensors.values())
        held = {(type(matrix), matrix.data.dtype) for matrix in matrices}
        head = HeadMatrix, torch.float32 if online else torch.int8
        assert held == {(Matrix, torch.int8), (ExpertMatrices, torch.int8), head}
    for llm in (whole, split):
        assert_same_as_whole(llm, twin, PROMPTS[:2], tokens=2)


def test_one_fused_matrix_may_hold_three_formats(checkpoint, tmp_path, split_llm):
    folder, twin = write_int8(checkpoint("qwen3_next"), tmp_path, ("k_proj",), ("v_proj",))
    llm = split_llm(folder, **BUDGET)
    decoder = engine_of(llm).executor.workers[0].model.decoder
    qkv = next(m for m in matrices_of(decoder) if len(set(m.quantized.values())) > 1)
    assert [method.name for method in qkv.quantized.values()] == ["int8", "FP8"]
    assert_same_as_whole(llm, twin, PROMPTS[:2], tokens=2)


def test_a_format_may_serve_only_its_own_checkpoints(checkpoint, monkeypatch):
    monkeypatch.setattr(Int8Config, "online_method", None)
    with pytest.raises(InvalidArgumentError, match="'int8' needs a checkpoint that is stored in"):
        make_llm(checkpoint("qwen3_next"), quantization="int8")
