"""An FP8 model equals a float32 one that holds the same numbers."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from stateline import ModelLoadError
from stateline.config.engine import EngineConfig
from stateline.kernels.interface.fp8 import FP8
from stateline.loading.files import ModelFiles
from stateline.loading.loader import load_weights
from stateline.models import build_model
from stateline.worker.startup.placement import choose_format
from tests.checkpoints import edit_config
from tests.engine.parity import TRITON, assert_matches_oracle, make_llm, scored
from tests.families import dense, families
from tests.families.delta_net import write_qwen
from tests.internals import engine_of
from tests.parallel.comparison import BUDGET, PROMPTS, assert_same_as_whole, scores
from tests.quantization.checkpoints import (
    compressed_tensors,
    held_bytes,
    is_matrix,
    layer_matrices,
    write_fp8,
)

BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
# How each is written. The blocks don't divide every matrix, and two ranks cut through some.
FORMATS = {
    "channel": {"config": compressed_tensors()},
    "tensor": {"config": compressed_tensors("tensor"), "block": (None, None)},
    "block": {"config": compressed_tensors("block", block_structure=[24, 32]), "block": (24, 32)},
    "group": {"config": compressed_tensors("group", group_size=32), "block": (1, 32)},
    "fp8 tensor": {"config": {"quant_method": "fp8"}, "block": (None, None)},
    "fp8 block": {"config": BLOCKS, "block": (16, 32), "suffix": "_scale_inv"},
}
QUICK = ("bamba", "granitemoehybrid")
KINDS = [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in families()]


def model_of(llm):
    return engine_of(llm).executor.worker.model


def prompts_of(kind):
    return families()[kind].prompts(1, 21)


@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_is_quantized_as_it_loads(checkpoint, tmp_path, split_llm, kind):
    _, twin = write_fp8(checkpoint(kind), tmp_path)
    whole = make_llm(checkpoint(kind), quantization="fp8", **BUDGET)
    assert {matrix.data.dtype for matrix in layer_matrices(model_of(whole))} == {FP8}
    for llm in (whole, split_llm(checkpoint(kind), quantization="fp8", **BUDGET)):
        assert_same_as_whole(llm, twin, prompts_of(kind), tokens=3)


@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_loads_with_block_scales(checkpoint, tmp_path, split_llm, kind):
    folder, twin = write_fp8(checkpoint(kind), tmp_path, **FORMATS["fp8 block"])
    for llm in (make_llm(folder, **BUDGET), split_llm(folder, **BUDGET)):
        assert_same_as_whole(llm, twin, prompts_of(kind), tokens=3)


@pytest.mark.parametrize("name", FORMATS)
def test_each_published_format_matches_transformers(checkpoint, tmp_path, split_llm, name):
    """q, k and v are one GEMM here, and each has a scale of its own."""
    folder, twin = write_fp8(checkpoint("llama"), tmp_path, **FORMATS[name])
    llm = make_llm(folder, quantization="fp8")
    assert held_bytes(model_of(llm)) == llm.facts.weight_bytes < make_llm(twin).facts.weight_bytes
    for engine in (llm, split_llm(folder)):
        assert_matches_oracle(twin, engine.generate(PROMPTS[:2], scored(3), use_tqdm=False))


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("qwen3_next", r".*(in_proj_ba|k_proj|layers\.1\.mlp\.experts\.2\.up_proj)$"),
        pytest.param("zamba2", r".*adapter_list.*", marks=pytest.mark.slow),
        ("bamba", r"model\.layers\.0\..*"),
    ],
)
def test_ignored_layers_keep_their_precision(checkpoint, tmp_path, split_llm, kind, pattern):
    """Also those that share a GEMM with an 8-bit layer."""

    def chosen(name, tensor):
        return is_matrix(name, tensor) and not re.match(pattern, name.removesuffix(".weight"))

    config = compressed_tensors(ignore=["lm_head", f"re:{pattern}"])
    folder, twin = write_fp8(checkpoint(kind), tmp_path, config, chosen=chosen)
    llm = make_llm(folder, **BUDGET)
    assert held_bytes(model_of(llm)) == pytest.approx(llm.facts.weight_bytes, rel=0.01)
    for engine in (llm, split_llm(folder, **BUDGET)):
        assert_same_as_whole(engine, twin, tokens=3)


def test_the_tensors_win_over_the_lists(checkpoint, tmp_path):
    """The head and the routers are in 8 bits against the config's word, and o_proj is not."""

    def chosen(name, tensor):
        others = ("lm_head.weight", ".gate.weight")
        return name.endswith(others) or (is_matrix(name, tensor) and "o_proj" not in name)

    folder, twin = write_fp8(checkpoint("qwen3_next"), tmp_path, BLOCKS, (16, 32), chosen=chosen)
    assert_same_as_whole(make_llm(folder, **BUDGET), twin, tokens=3)


def test_experts_may_be_stored_as_one_stack(tmp_path):
    source = write_qwen("qwen3_5_moe_text", tmp_path / "source")
    folder, twin = write_fp8(source, tmp_path, **FORMATS["fp8 block"])
    tensors = load_file(folder / "model.safetensors")
    layers = {name.partition(".experts.")[0] for name in tensors if ".experts." in name}
    count = ModelFiles.open(str(folder)).config["num_experts"]
    for layer in layers:
        for stack, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            for suffix in ("", "_scale_inv"):
                name = f"{layer}.experts.{{}}.{{}}_proj.weight{suffix}"
                experts = [[tensors.pop(name.format(n, p)) for p in parts] for n in range(count)]
                stacked = torch.stack([torch.cat(expert) for expert in experts])
                tensors[f"{layer}.experts.{stack}_proj{suffix}"] = stacked
    save_file(tensors, folder / "model.safetensors")
    assert_same_as_whole(make_llm(folder, **BUDGET), twin, tokens=3)


def test_latent_experts_and_biases(tmp_path):
    source = dense.write("nemotron_h", tmp_path / "source", moe_latent_size=16, mlp_bias=True)
    _, twin = write_fp8(source, tmp_path)
    assert_same_as_whole(make_llm(source, quantization="fp8", **BUDGET), twin, tokens=3)


def test_dummy_weights_are_the_same_model_rounded(checkpoint):
    plain, quantized = (
        scores(make_llm(checkpoint("bamba"), load_format="dummy", **more), PROMPTS[1:2], 1)[1]
        for more in ({}, {"quantization": "fp8"})
    )
    errors = torch.tensor([plain[key] - quantized[key] for key in plain.keys() & quantized.keys()])
    assert 0.005 < errors.abs().mean() < 0.2  # another model would be off by about one


def test_no_matrix_is_ever_allocated_in_16_bits(checkpoint, monkeypatch):
    monkeypatch.setattr("stateline.layers.matrix._LOADED_AT_ONCE", 1000)
    files, sizes = ModelFiles.open(str(checkpoint("bamba"))), []
    model = build_model(files.config, {})
    choose_format(model, EngineConfig(files.name, quantization="fp8"))

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            out = operation(*arguments, **options or {})
            is_new = not any(result.alias_info for result in operation._schema.returns)
            if is_new and torch.is_tensor(out) and out.itemsize > 1 and out.dim() == 2:
                sizes.append(out.numel())
            return out

    with Allocations():
        load_weights(model, files, "auto", torch.device("cpu"), torch.bfloat16)
    assert min(matrix.data.numel() for matrix in layer_matrices(model)) > 4000
    assert [size for size in sizes if size > 4000] == [256 * 64] * 2  # the embedding and the head


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bamba", "qwen3_next", "zamba2"])
def test_the_triton_kernels(checkpoint, tmp_path, kind):
    _, twin = write_fp8(checkpoint(kind), tmp_path)
    llm = make_llm(checkpoint(kind), TRITON, quantization="fp8", **BUDGET)
    assert_same_as_whole(llm, twin, PROMPTS[1:2], tokens=3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["channel", "fp8 block"])
def test_fp8_gemms_in_graphs(checkpoint, tmp_path, name):
    folder, twin = write_fp8(checkpoint("bamba"), tmp_path, **FORMATS[name])
    llm = make_llm(folder, TRITON, dtype="bfloat16")
    for prompts in (PROMPTS, PROMPTS[:1]):
        # Inputs have 3 bits of mantissa. A wrong result would be off by about one on average.
        assert_matches_oracle(twin, llm.generate(prompts, scored(12), use_tqdm=False), 0.75)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("no scale", r"q_proj.weight is F8_E4M3.* a scale for each"),
        ("no config", r"is F8_E4M3.* a quantization_config"),
        ("other blocks", r"weight_scale_inv is float32 \[\d+, \d+\].* block of \[128, 128\]"),
    ],
)
def test_a_broken_checkpoint_is_explained(checkpoint, tmp_path, change, message):
    folder, _ = write_fp8(checkpoint("llama"), tmp_path, **FORMATS["fp8 block"])
    if change == "no scale":
        tensors = load_file(folder / "model.safetensors")
        del tensors["model.layers.0.self_attn.q_proj.weight_scale_inv"]
        save_file(tensors, folder / "model.safetensors")
    else:
        config = BLOCKS | {"weight_block_size": [128, 128]} if change == "other blocks" else None
        edit_config(folder, quantization_config=config)
    with pytest.raises(ModelLoadError, match=message):
        make_llm(folder)
