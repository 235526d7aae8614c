"""What the four families' configs say, and what their files may get wrong."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import InvalidArgumentError, ModelLoadError
from stateline.config.arguments import check_arguments
from stateline.layers.matrix import Matrix, matrices_of
from stateline.loading.files import ModelFiles
from stateline.loading.loader import load_weights
from stateline.models import build_model
from stateline.quantization import codes
from tests.engine.parity import make_llm
from tests.quantization import packing
from tests.quantization.packing import FORMATS, Integers, compressed_config, write

LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
LAYER = "model.layers.1.mlp.down_proj"
GPTQ, AWQ = Integers().gptq_config(), Integers(symmetric=False).awq_config()
INT4, INT8 = Integers().weights, Integers(8).weights


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def formats_of(model):
    return {
        name.removesuffix(".weight"): matrix.quantized[name].name
        if name in matrix.quantized
        else None
        for matrix in matrices_of(model.decoder)
        for name in matrix.segments
    }


def load(folder):
    files = ModelFiles.open(str(folder))
    model = build_model(files.config, {})
    load_weights(model, files, "auto", torch.device("cpu"), torch.float32)
    return model


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("config", "q_proj", "down_proj", "head"),
    [
        (GPTQ, "int4", "int4", None),
        (GPTQ | {"lm_head": True, "bits": 8}, "int8", "int8", "int8"),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, ".*": {"bits": 8}}}, None, "int8", None),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "int4", None, None),
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, None, "int4", None),
        (AWQ | {"modules_to_not_convert": None, "version": "gemm"}, "int4", "int4", None),
        (compressed_config("pack-quantized", INT4, ignore=()), "int4", "int4", "int4"),
        (compressed_config("mixed-precision", INT4, (["re:.*mlp"], INT8)), "int4", "int8", None),
        (compressed_config("pack-quantized", INT4, (["Embedding"], INT8)), "int4", "int4", None),
        (modelopt("NVFP4"), "NVFP4", "NVFP4", None),
        (modelopt("NVFP4", ignore=["model.layers.1.self_attn*"]), None, "NVFP4", "NVFP4"),
        ({"quant_algo": "FP8", "ignore": ["model.layers.lm_head"]}, "FP8", "FP8", None),
        (modelopt(None, kv_cache_quant_algo="FP8"), None, None, None),
    ],
)
def test_the_lists_give_each_layer_its_format(config, q_proj, down_proj, head):
    formats = formats_of(build_model(LLAMA, {"quantization_config": config}))
    names = "model.layers.1.self_attn.q_proj", LAYER, "lm_head"
    assert [formats[name] for name in names] == [q_proj, down_proj, head]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQ | {"bits": 3}, "3-bit integers"),
        (GPTQ | {"bits": None}, "bits is missing"),
        (GPTQ | {"group_size": 8}, "groups of 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format set to marlin"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "no pattern"),
        (GPTQ | {"dynamic": {".*": 8}}, r"dynamic.\.\* must be an object"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "2-bit integers"),
        (AWQ | {"version": "gemv"}, "version set to gemv"),
        (AWQ | {"bits": 8}, "bits set to 8"),
        (modelopt("W4A8_AWQ"), "quant_algo set to W4A8_AWQ"),
        (modelopt("NVFP4", group_size=32), "group_size set to 32"),
        (modelopt("MIXED_PRECISION"), "no quantized_layers"),
        (modelopt("MIXED_PRECISION", quantized_layers={LAYER: {"quant_algo": "MXFP8"}}), LAYER),
        (compressed_config("marlin-24", INT4), "format set to marlin-24"),
        (compressed_config("pack-quantized", INT4 | {"strategy": "block"}), "set to block"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(ModelLoadError, match=named):
        build_model(LLAMA, {"quantization_config": config})


def test_vllms_names_are_accepted_and_need_such_a_checkpoint(checkpoint):
    names = "modelopt modelopt_fp4 compressed-tensors gptq gptq_marlin moe_wna16 awq awq_marlin"
    for name in names.split():
        assert check_arguments("model", {"quantization": name}).engine.quantization == name
    with pytest.raises(InvalidArgumentError, match="'awq' needs a checkpoint that is stored in"):
        make_llm(checkpoint("llama"), quantization="awq")


@pytest.mark.parametrize(
    ("in_config", "expected"),
    [
        (None, "NVFP4"),
        ({"quant_algo": "MIXED_PRECISION"}, "NVFP4"),
        (compressed_config("pack-quantized", INT4), "int4"),
    ],
    ids=["silent", "in part", "another family"],
)
def test_modelopts_own_file(tmp_path, in_config, expected):
    layers = {"model.layers.1.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    own = packing.modelopt_config("MIXED_PRECISION", quantized_layers=layers)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own), "utf-8-sig")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": in_config}))
    assert formats_of(build_model(ModelFiles.open(str(tmp_path)).config, {}))[LAYER] == expected


def with_first(value):
    def change(tensor):
        changed = tensor.float()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


NAN, INFINITY, NOT_FINITE = with_first(torch.nan), with_first(torch.inf), "has a scale that is NaN"


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        (
            "modelopt nvfp4",
            "weight_scale",
            lambda it: it[:, 1:],
            r"is F8_E4M3 \[64, 5\].*\[64, 6\]",
        ),
        ("modelopt nvfp4", "weight_scale", NAN, NOT_FINITE),
        ("modelopt nvfp4", "weight_scale", with_first(-1), NOT_FINITE),
        ("modelopt nvfp4", "weight_scale_2", INFINITY, NOT_FINITE),
        ("modelopt nvfp4", "weight_scale_2", None, "is missing"),
        ("modelopt fp8", "weight_scale", NAN, NOT_FINITE),
        ("compressed nvfp4", "weight_global_scale", with_first(0), NOT_FINITE),
        ("compressed mxfp4", "weight_scale", with_first(255), NOT_FINITE),
        ("compressed int4", "weight_scale", torch.t, r"is float16 \[2, 64\].*\[64, 2\]"),
        ("compressed int4", "weight_packed", lambda it: it[:, 1:], "is I32 .* fits none"),
        ("compressed int4 zeros", "weight_zero_point", None, "is missing"),
        ("gptq", "scales", lambda it: it[1:], r"is float16 \[2, 64\].*\[3, 64\]"),
        ("gptq", "scales", INFINITY, NOT_FINITE),
        ("gptq", "g_idx", with_first(7), "doesn't put 32 columns in each group"),
        ("gptq order", "g_idx", None, "is missing"),
        ("awq", "qzeros", None, "is missing"),
    ],
)
def test_a_bad_tensor_is_named_before_any_is_copied(
    checkpoint, tmp_path, monkeypatch, name, part, change, message
):
    def spoil(tensors):
        tensor = tensors.pop(f"{LAYER}.{part}")
        tensors |= {f"{LAYER}.{part}": change(tensor)} if change else {}

    folder, _ = write(checkpoint("llama"), tmp_path, *FORMATS[name])
    edit_tensors(folder, spoil)
    monkeypatch.setattr(Matrix, "allocate", None)
    with pytest.raises(ModelLoadError, match=f"{LAYER}.{part} {message}.* the model again"):
        load(folder)


@pytest.mark.parametrize("config", [None, AWQ], ids=["no config", "another family's"])
@pytest.mark.parametrize("name", ["modelopt nvfp4", "compressed int4", "gptq"])
def test_tensors_in_an_unknown_format_are_named(checkpoint, tmp_path, monkeypatch, name, config):
    folder, _ = write(checkpoint("llama"), tmp_path, config or {}, FORMATS[name][1])
    monkeypatch.setattr(Matrix, "allocate", None)
    with pytest.raises(ModelLoadError, match=r"model\.layers\.0\.(?s:.*)quantization_config"):
        load(folder)


@pytest.mark.parametrize(("name", "part"), [("gptq", "qweight"), ("modelopt nvfp4", "weight")])
def test_an_interrupted_download_is_noticed(checkpoint, tmp_path, name, part):
    def cut(tensors):
        stored = tensors[f"{LAYER}.{part}"]
        stored.view(-1)[stored.shape[1] * 5 // 2 : stored.shape[1] * 6] = 0

    folder, _ = write(checkpoint("llama"), tmp_path, *FORMATS[name])
    edit_tensors(folder, cut)
    with pytest.raises(ModelLoadError, match="a run of zeros cuts through a row"):
        load(folder)


def test_what_no_output_depends_on_is_passed_over(checkpoint, tmp_path):
    """A symmetric matrix's zero points may be in either version, whatever the config says."""
    scheme, source = Integers(), checkpoint("llama")
    folder, _ = write(source, tmp_path / "clean", GPTQ, scheme.gptq)
    other, _ = write(source, tmp_path / "other", GPTQ, scheme.gptq_v2)
    more = {
        "model.layers.0.self_attn.k_proj.k_scale": torch.ones(()),
        f"{LAYER}.bias": torch.zeros(64),
    }
    edit_tensors(other, lambda tensors: tensors.update(more))
    for ours, theirs in zip(
        *(matrices_of(load(it).decoder) for it in (folder, other)), strict=True
    ):
        torch.testing.assert_close(ours.tensors, theirs.tensors, rtol=0, atol=0)
        assert "zeros" not in ours.tensors


@pytest.mark.parametrize("bits", [4, 8])
def test_gptqs_first_version_can_store_a_zero_point_of_zero(checkpoint, tmp_path, bits):
    def loaded(pack, layout):
        config = scheme.gptq_config(checkpoint_format=layout)
        folder, _ = write(checkpoint("llama"), tmp_path / layout, config, pack)
        return matrices_of(load(folder).decoder)[0].tensors["zeros"]

    scheme = Integers(bits, symmetric=False)
    first = loaded(lambda name, tensor: scheme.gptq(name, tensor.abs()), "gptq")
    assert not first.any()


def test_every_fp4_scale_is_kept_exactly():
    def values(scales, row_scales):
        return (scales.short() << 7).view(torch.float16).double() * row_scales

    e4m3 = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)
    ones = codes.nvfp4_row_scales(torch.ones(()))
    assert values(codes.nvfp4_scales(e4m3), ones).equal(e4m3.double())
    e8m0 = (torch.arange(30) + torch.arange(0, 225)[:, None]).to(torch.uint8)
    exact = (e8m0.double() - 127).exp2()
    assert values(codes.mxfp4_scales(e8m0), codes.mxfp4_row_scales(e8m0)).equal(exact)
