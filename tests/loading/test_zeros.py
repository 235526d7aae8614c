"""Zeros from damage are refused, and those that a model may really have are not."""

import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import ModelLoadError
from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families import families
from tests.loading.test_leftovers import write_shards
from tests.loading.test_weights import EMBEDDING, HEAD, KEY
from tests.quantization.checkpoints import compressed_tensors, write_fp8

IN_CI = ("bamba", "mllama", "qwen3_next", "zamba2")
KINDS = [pytest.param(kind, marks=[] if kind in IN_CI else pytest.mark.slow) for kind in families()]


def tensors_of(source, folder):
    shutil.copy(source / "config.json", folder)
    return load_file(source / "model.safetensors")


def zero_out(path, start=0.5, end=1.0):
    """The bounds are shares of the file, or offsets."""
    content = bytearray(path.read_bytes())
    first, last = (at if isinstance(at, int) else int(at * len(content)) for at in (start, end))
    content[first:last] = bytes(last - first)
    path.write_bytes(content)


def offset_of(path, values):
    return path.read_bytes().index(values.numpy().tobytes())


def assert_refused(folder, path):
    with pytest.raises(ModelLoadError, match=f"{path.name} is (truncated or )?damaged"):
        make_llm(folder)


def assert_runs_as_in_transformers(folder):
    results = make_llm(folder).generate(random_prompts(20), scored(1), use_tqdm=False)
    assert_matches_oracle(folder, results)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shard_whose_second_half_is_zeros(checkpoint, tmp_path, kind, dtype):
    stored = tensors_of(checkpoint(kind), tmp_path)
    tensors = {name: stored[name].to(dtype) for name in stored if ".visual." not in name}
    for shard in write_shards(tmp_path, tensors, shards=2):
        intact = shard.read_bytes()
        zero_out(shard)
        assert_refused(tmp_path, shard)
        shard.write_bytes(intact)


def test_a_file_that_is_zeros_from_any_byte_on(checkpoint, tmp_path):
    folder, rng = shutil.copytree(checkpoint("bamba"), tmp_path / "model"), random.Random(0)
    for start in sorted((rng.uniform(0.01, 0.9) for _ in range(40)), reverse=True):
        zero_out(folder / "model.safetensors", start)
        assert_refused(folder, folder / "model.safetensors")


@pytest.mark.parametrize("start", ["a row", "a tensor"])
def test_zeros_to_the_end_that_start_at_a_boundary(checkpoint, tmp_path, start):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    path = folder / "model.safetensors"
    tensors = load_file(path)
    first = tensors[KEY][5] if start == "a row" else tensors["model.layers.1.mlp.down_proj.weight"]
    zero_out(path, offset_of(path, first))
    assert_refused(folder, path)


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("fault", ["second half", "hole"])
def test_a_pickle(checkpoint, tmp_path, archive, fault):
    path, tensors = tmp_path / "pytorch_model.bin", tensors_of(checkpoint("bamba"), tmp_path)
    torch.save(tensors, path, _use_new_zipfile_serialization=archive)
    hole = offset_of(path, tensors[KEY][3, 20:])
    zero_out(path, *((hole, hole + 4096) if fault == "hole" else ()))
    assert_refused(tmp_path, path)


def test_an_fp8_checkpoint(checkpoint, tmp_path):
    folder, _ = write_fp8(checkpoint("bamba"), tmp_path, compressed_tensors())
    zero_out(folder / "model.safetensors", 0.8)
    assert_refused(folder, folder / "model.safetensors")


@pytest.mark.parametrize("start", [0, 100_000])
def test_a_damaged_copy_of_a_tied_head_is_not_taken_for_a_trained_one(checkpoint, tmp_path, start):
    tensors = tensors_of(checkpoint("llama"), tmp_path)
    tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors[HEAD].view(-1)[start // 9 :] = 0
    save_file(tensors, tmp_path / "model.safetensors")
    assert_refused(edit_config(tmp_path, tie_word_embeddings=True), tmp_path / "model.safetensors")


ZERO_AT_FIRST = re.compile(
    r"norm|bias|_gate(\.weight)?$|\.gate(\.weight)?$|gate_(attn|ffn)|router|adapter"
    r"|(o|out|down)_proj|fc2|output_linear|experts\.[123]\.|tile_.*embedding"
)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shards", [1, 7])
def test_zeros_that_a_model_may_have(checkpoint, tmp_path, kind, shards):
    tensors = tensors_of(checkpoint(kind), tmp_path)
    for name, tensor in tensors.items():
        if ZERO_AT_FIRST.search(name):
            tensor.zero_()
        elif re.search(r"embed_tokens|embeddings|shared\.weight|lm_head", name):
            tensor[0] = tensor[150:] = 0
    write_shards(tmp_path, tensors, shards=shards)
    assert sum(not tensor.any() for tensor in tensors.values()) > 2
    for settings in checkpoint(kind).glob("*processor_config.json"):
        shutil.copy(settings, tmp_path)
    assert make_llm(tmp_path).facts == make_llm(checkpoint(kind)).facts


@pytest.mark.parametrize("sparsity", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("padded_columns", [0, 24])
def test_pruned_rows_of_sparse_and_padded_matrices(checkpoint, tmp_path, sparsity, padded_columns):
    tensors, generator = tensors_of(checkpoint("llama"), tmp_path), torch.Generator().manual_seed(0)
    for matrix in (tensor for tensor in tensors.values() if tensor.dim() == 2):
        matrix[torch.rand(matrix.shape, generator=generator) < sparsity] = 0
        matrix[torch.rand(len(matrix), generator=generator) < 0.3] = 0
        matrix[:, matrix.shape[1] - padded_columns :] = 0
    save_file(tensors, tmp_path / "model.safetensors")
    assert_runs_as_in_transformers(tmp_path)


def test_a_row_that_has_underflowed_beside_a_pruned_one(checkpoint, tmp_path):
    tensors = tensors_of(checkpoint("llama"), tmp_path)
    tensors[HEAD][5:8] = 0
    tensors[HEAD][5, :32] = tensors[HEAD][7, 32:] = -0.0
    save_file(tensors, tmp_path / "model.safetensors")
    assert_runs_as_in_transformers(tmp_path)
