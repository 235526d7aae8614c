"""Weight files that an earlier save has left beside the new ones."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import ModelLoadError
from tests.checkpoints import edit_config
from tests.engine.parity import make_llm
from tests.executor.ranks import scores
from tests.loading.test_weights import FORMATS, HEAD, KEY, assert_same, load
from tests.quantization import packing
from tests.verify.faults import run_verify


@pytest.fixture
def new(checkpoint, tmp_path):
    shutil.copy(checkpoint("bamba") / "config.json", tmp_path)
    return load_file(checkpoint("bamba") / "model.safetensors")


@pytest.fixture
def old(new):
    return new | {KEY: new[KEY] + 1}


def write_shards(folder, tensors, filename="model.safetensors", save=save_file, shards=3):
    """Returns the paths of the shards, which hold the tensors in the order of their names."""
    names = sorted(tensors)
    shard_of = {name: f"{i * shards // len(names)}-{filename}" for i, name in enumerate(names)}
    for shard in set(shard_of.values()):
        save({name: tensors[name] for name in names if shard_of[name] == shard}, folder / shard)
    (folder / f"{filename}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return [folder / shard for shard in sorted(set(shard_of.values()))]


@FORMATS
def test_two_complete_sets_that_differ_are_refused(tmp_path, new, old, filename, save):
    save(old, tmp_path / filename)
    write_shards(tmp_path, new, filename, save)
    with pytest.raises(
        ModelLoadError, match=f"differ in {KEY}: {filename}.index.*, and {filename}"
    ):
        load(tmp_path)


@FORMATS
def test_two_equal_sets_load(tmp_path, new, filename, save):
    save(new, tmp_path / filename)
    write_shards(tmp_path, new, filename, save)
    assert_same(load(tmp_path), new)


@pytest.mark.parametrize(
    ("name", "scale"),
    [("gptq", "scales"), ("modelopt nvfp4", "weight_scale_2"), ("modelopt fp8", "weight_scale")],
)
def test_quantized_sets_are_compared_too(checkpoint, tmp_path, name, scale):
    folder, twin = packing.write(checkpoint("llama"), tmp_path, *packing.FORMATS[name])
    packed, plain = (load_file(each / "model.safetensors") for each in (folder, twin))
    scale = f"model.layers.0.mlp.up_proj.{scale}"
    for other in (plain, packed | {scale: 2 * packed[scale]}):
        write_shards(folder, other)
        with pytest.raises(ModelLoadError, match="two sets of weights, which differ"):
            make_llm(folder)
    write_shards(folder, packed)
    expected = scores(make_llm(folder), [{"prompt_token_ids": [3, 4, 5]}])
    write_shards(folder, {key: packed[key] for key in packed if key != scale})
    assert scores(make_llm(folder), [{"prompt_token_ids": [3, 4, 5]}]) == expected


def test_a_newer_pickle_is_compared_with_the_safetensors(tmp_path, new, old):
    rounded = {name: tensor.bfloat16() for name, tensor in old.items()}
    save_file(rounded, tmp_path / "model.safetensors")
    os.utime(tmp_path / "model.safetensors", (0, 0))
    torch.save(old, tmp_path / "pytorch_model.bin")
    load(tmp_path)
    torch.save(new, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match=f"differ in {KEY}: model.safetensors, and pytorch"):
        load(tmp_path)


def test_sets_that_differ_only_in_a_trained_head_are_refused(tmp_path, new):
    save_file(new, tmp_path / "model.safetensors")
    write_shards(tmp_path, {name: new[name] for name in new if name != HEAD})
    with pytest.raises(ModelLoadError, match=f"differ in {HEAD}"):
        load(edit_config(tmp_path, tie_word_embeddings=True))


@pytest.mark.parametrize("fault", ["deleted", "truncated", "damaged index", "a part"])
def test_incomplete_shards_give_way_to_a_single_file(tmp_path, new, old, fault, caplog):
    save_file(new, tmp_path / "model.safetensors")
    if fault == "a part":
        del old[HEAD]
    shard = write_shards(tmp_path, old)[1]
    if fault == "deleted":
        shard.unlink()
    elif fault != "a part":
        path = shard if fault == "truncated" else tmp_path / "model.safetensors.index.json"
        path.write_bytes(path.read_bytes()[:-9])
    assert_same(load(tmp_path), new)
    assert "Loading model.safetensors, " in caplog.text


@pytest.mark.parametrize("fault", ["truncated", "a part", "a smaller vocabulary"])
def test_an_incomplete_single_file_gives_way_to_shards(tmp_path, new, old, fault, caplog):
    path = tmp_path / "model.safetensors"
    stored = {"a part": {KEY: old[KEY]}, "a smaller vocabulary": old | {HEAD: old[HEAD][:-8]}}
    save_file(stored.get(fault, old), path)
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-9])
    write_shards(tmp_path, new)
    assert_same(load(tmp_path), new)
    assert "Loading model.safetensors.index.json, " in caplog.text


def test_an_index_may_list_the_single_file_as_a_shard(tmp_path, new, old):
    save_file(old, tmp_path / "model.safetensors")
    save_file({KEY: new[KEY]}, tmp_path / "update.safetensors")
    weight_map = dict.fromkeys(new, "model.safetensors") | {KEY: "update.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(load(tmp_path), new)


def test_among_shards_the_index_decides(tmp_path, new, old):
    for shard in write_shards(tmp_path, new):
        save_file({KEY: old[KEY], "stray.weight": torch.ones(3)} | load_file(shard), shard)
    assert_same(load(tmp_path), new)


def test_a_needed_tensor_that_the_index_forgot_is_found(tmp_path, new):
    for shard in write_shards(tmp_path, {name: new[name] for name in new if name != KEY})[:1]:
        save_file(load_file(shard) | {KEY: new[KEY]}, shard)
    assert_same(load(tmp_path), new)


def test_an_adapter_beside_the_weights_is_mentioned(tmp_path, new, caplog):
    save_file(new, tmp_path / "model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_same(load(tmp_path), new)
    assert "also holds an adapter, which isn't applied" in caplog.text


@pytest.mark.slow
def test_verify_reads_the_same_set_as_the_engine(tmp_path, new, old):
    save_file(new, tmp_path / "model.safetensors")
    write_shards(tmp_path, {name: old[name] for name in old if name != HEAD})
    assert run_verify(tmp_path, "float32").verdict == "match"
