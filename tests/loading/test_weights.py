import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline.distributed import Group, Ranks
from stateline.errors import ModelLoadError
from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.loading.loader import load_weights
from stateline.models import build_model
from tests.checkpoints import KINDS, NATIVE, TWIN, edit_config

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEY = "model.layers.1.self_attn.k_proj.weight"


def load(folder, load_format="auto", dtype=torch.float32):
    """Loads a model, and returns its weights under their declared names, in their stored order."""
    files = ModelFiles.open(str(folder))
    model = build_model(files.config, {})
    for weight in weights_of(model.decoder):
        weight.arrange = None
    load_weights(model, files, load_format, torch.device("cpu"), dtype)
    return {
        name: rows
        for weight in weights_of(model.decoder)
        for name, rows in zip(
            weight.segments,
            weight.data.view(weight.shape).split(list(weight.segments.values())),
            strict=True,
        )
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def tensors(checkpoint):
    return load_file(checkpoint("bamba") / "model.safetensors")


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A folder with the config that fits `tensors`, and no weights."""
    shutil.copy(checkpoint("bamba") / "config.json", tmp_path)
    return tmp_path


FORMATS = pytest.mark.parametrize(
    ("filename", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)


@pytest.mark.parametrize("kind", KINDS)
def test_every_stored_tensor_lands_in_its_weight(checkpoint, kind):
    assert_same(load(checkpoint(kind)), load_file(checkpoint(kind) / "model.safetensors"))


@FORMATS
def test_shards_load(folder, tensors, filename, save):
    shard_of = {name: f"{i % 3}-{filename}" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / f"{filename}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_same(load(folder), tensors)


@FORMATS
def test_loaded_weights_outlive_their_file(folder, tensors, filename, save):
    save(tensors, folder / filename)
    loaded = load(folder)
    (folder / filename).write_bytes(bytes((folder / filename).stat().st_size))
    assert_same(loaded, tensors)


def test_an_old_pickle_with_transposed_tensors_loads(folder, tensors):
    stored = tensors | {KEY: tensors[KEY].T.contiguous().T}
    torch.save(stored, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    loaded = load(folder)
    assert_same(loaded, tensors)
    assert loaded[KEY].is_contiguous()


def test_the_native_format_equals_that_of_transformers(checkpoint):
    assert_same(load(checkpoint(NATIVE)), load(checkpoint(NATIVE) / TWIN))


def test_mistrals_consolidated_file_loads(checkpoint, tmp_path):
    tensors = load_file(checkpoint("mamba2") / "model.safetensors")
    stored = {f"model.{name.replace('embeddings', 'embedding')}": tensors[name] for name in tensors}
    save_file(stored, tmp_path / "consolidated.safetensors")
    shutil.copy(checkpoint("mamba2") / "config.json", tmp_path)
    assert_same(load(tmp_path), tensors)


def test_weights_are_cast_except_those_of_the_recurrence(checkpoint, tensors):
    expected = {
        name: tensor if name.endswith((".A_log", ".dt_bias", ".D")) else tensor.bfloat16()
        for name, tensor in tensors.items()
    }
    assert_same(load(checkpoint("bamba"), dtype=torch.bfloat16), expected)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_weight_is_stored_under_either_name_or_both(folder, tensors, names):
    del tensors[HEAD]
    stored = dict(tensors)
    tied = stored.pop(EMBEDDING)
    save_file(stored | {name: tied.clone() for name in names}, folder / "model.safetensors")
    assert_same(load(edit_config(folder, tie_word_embeddings=True)), tensors)


@FORMATS
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.rotary_emb.inv_freq",
        "model.layers.1.self_attn.rotary_emb.cos_cached",
        "model.rotary_emb.sin_cached",
        "model.position_ids",
        "model.layers.1.self_attn.k_scale",
        "model.layers.1.self_attn.o_proj._extra_state",
        "v_head.summary.weight",
    ],
)
def test_tensors_that_no_output_depends_on_are_skipped(folder, tensors, name, filename, save):
    save(tensors | {name: torch.ones(4)}, folder / filename)
    assert_same(load(folder), tensors)


def test_transformer_engines_state_need_not_be_a_tensor(folder, tensors):
    torch.save(tensors | {"lm_head._extra_state": None}, folder / "pytorch_model.bin")
    assert_same(load(folder), tensors)


def test_a_bias_that_the_config_lacks_is_skipped_only_if_it_is_zero(folder, tensors):
    name, bias = KEY.replace(".weight", ".bias"), torch.zeros(32)
    save_file(tensors | {name: bias}, folder / "model.safetensors")
    assert_same(load(folder), tensors)
    bias[7] = 0.5
    save_file(tensors | {name: bias}, folder / "model.safetensors")
    with pytest.raises(ModelLoadError, match=f"1 unused: {name}"):
        load(folder)


@pytest.mark.parametrize("prefix", ["model.language_model.", ""])
def test_qwens_vision_tower_and_mtp_head_are_skipped_under_any_prefix(checkpoint, tmp_path, prefix):
    source = checkpoint("qwen3_5")
    stored = {
        name.replace("model.visual.", f"{prefix}visual."): tensor
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    assert any(name.startswith(f"{prefix}visual.") for name in stored)
    save_file(stored | {f"{prefix}mtp.fc.weight": torch.ones(4, 8)}, tmp_path / "model.safetensors")
    shutil.copy(source / "config.json", tmp_path)
    assert_same(load(tmp_path), load(source))


def test_qwens_prefix_may_be_saved_three_times(checkpoint, tmp_path):
    source = checkpoint("qwen3_5")
    stored = {
        name.replace("language_model.", "language_model." * 3): tensor
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    assert any(name.count("language_model") == 3 for name in stored)
    save_file(stored, tmp_path / "model.safetensors")
    shutil.copy(source / "config.json", tmp_path)
    assert_same(load(tmp_path), load(source))


def test_an_adapter_saved_inside_its_model_is_named(folder, tensors):
    stored = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    stored[f"base_model.model.{KEY[:-7]}.lora_A.default.weight"] = torch.ones(4, 64)
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(ModelLoadError, match=r"LoRA adapter that isn't merged.*merge_and_unload"):
        load(folder)


def test_every_mismatch_is_named_at_once_before_anything_is_allocated(folder, tensors):
    del tensors[HEAD]
    tensors |= {"stray.weight": torch.ones(3), KEY: torch.ones(64, 32)}
    save_file(tensors, folder / "model.safetensors")
    files = ModelFiles.open(str(folder))
    model = build_model(files.config, {})
    with pytest.raises(ModelLoadError) as caught:
        load_weights(model, files, "auto", torch.device("cpu"), torch.float32)
    assert f"1 missing: {HEAD}" in str(caught.value)
    assert "1 unused: stray.weight" in str(caught.value)
    assert f"1 misshapen: {KEY} is [64, 32] instead of [32, 64]" in str(caught.value)
    weights = weights_of(model.decoder)
    assert not any("data" in vars(weight) or getattr(weight, "tensors", {}) for weight in weights)


def test_a_long_list_of_mismatches_is_cut_short(folder, checkpoint):
    shutil.copy(checkpoint("mamba2") / "model.safetensors", folder)
    with pytest.raises(ModelLoadError, match=r"missing: .* and \d+ more") as caught:
        load(folder)
    assert len(str(caught.value)) < 800


@FORMATS
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_tensors_are_refused(folder, tensors, filename, save, dtype):
    save(tensors | {KEY: tensors[KEY].to(dtype)}, folder / filename)
    with pytest.raises(ModelLoadError, match=f"{KEY} is .*not quantized"):
        load(folder)


@FORMATS
@pytest.mark.parametrize("kept", [0, 5, 200, 100_000, -1])
def test_a_truncated_file_is_named(folder, tensors, filename, save, kept):
    save(tensors, folder / filename)
    (folder / filename).write_bytes((folder / filename).read_bytes()[:kept])
    with pytest.raises(ModelLoadError, match=f"{filename} is truncated or damaged"):
        load(folder)


@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("<!DOCTYPE html><title>Sign in</title>", "truncated or damaged"),
    ],
)
def test_text_in_place_of_weights_is_explained(folder, filename, content, message):
    (folder / filename).write_text(content)
    with pytest.raises(ModelLoadError, match=message):
        load(folder)


def test_python_objects_are_not_unpickled(folder, tensors):
    torch.save(tensors | {"ratio": Fraction(1, 3)}, folder / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match="never unpickled"):
        load(folder)


def test_a_training_checkpoint_is_explained(folder, tensors):
    torch.save({"model": tensors, "step": 7}, folder / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match="state_dict alone"):
        load(folder)


def test_dummy_weights_need_only_a_config_and_leave_the_global_seed_alone(folder, tensors):
    before = torch.get_rng_state()
    dummy = load(folder, "dummy")
    assert torch.equal(torch.get_rng_state(), before)
    assert dummy.keys() == tensors.keys()
    assert all(tensor.isfinite().all() and tensor.std() > 0 for tensor in dummy.values())


def test_dummy_weights_are_the_same_model_in_every_dtype(folder):
    full, half = load(folder, "dummy"), load(folder, "dummy", torch.bfloat16)
    assert_same(half, {name: full[name].to(half[name].dtype) for name in full})


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("name", [EMBEDDING, KEY, "model.layers.0.mlp.down_proj.weight", HEAD])
@pytest.mark.parametrize("place", [0.1, 0.49, 0.8])
def test_some_rank_finds_a_hole_of_zeros_wherever_it_is(
    checkpoint, tmp_path, tensor, stages, name, place
):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    tensors = load_file(checkpoint("llama") / "model.safetensors")
    rows, width = tensors[name].shape
    first = int(place * rows) * width + 10
    tensors[name].view(-1)[first : first + 3 * width] = 0
    save_file(tensors, tmp_path / "model.safetensors")
    files = ModelFiles.open(str(tmp_path))

    def load_on_every_rank():
        for rank in range(tensor * stages):
            ranks = Ranks(Group(rank % tensor, tensor), Group(rank // tensor, stages))
            model = build_model(files.config, {}, ranks)
            load_weights(model, files, "auto", torch.device("cpu"), torch.float32)

    with pytest.raises(ModelLoadError, match=f"cuts through a row of {name}"):
        load_on_every_rank()
