"""The config ties the head, but training has stored another."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import NATIVE, edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, draft_model, make_llm, scored
from tests.internals import engine_of
from tests.loading.test_weights import EMBEDDING, HEAD, assert_same, load
from tests.quantization.checkpoints import compressed_tensors, is_matrix, write_fp8
from tests.verify.faults import run_verify


def tied_copy(source, folder):
    return edit_config(shutil.copytree(source, folder), tie_word_embeddings=True)


def logprobs(folder, **arguments):
    (result,) = make_llm(folder, **arguments).generate(random_prompts(20), scored(3))
    return result.prompt_logprobs, result.outputs[0].logprobs


@pytest.mark.parametrize("kind", ["llama", "mamba2"])
def test_the_stored_head_is_used(checkpoint, tmp_path, kind, caplog):
    folder = tied_copy(checkpoint(kind), tmp_path / "tied")
    llm = make_llm(folder, speculative_config=draft_model(folder))
    assert_matches_oracle(checkpoint(kind), llm.generate(random_prompts(20), scored(3)))
    assert "Set tie_word_embeddings to false" in caplog.text


@pytest.mark.parametrize(("kind", "file"), [("bart", "model.safetensors"), (NATIVE, "*.bin")])
def test_a_model_that_is_usually_tied_takes_a_stored_head(checkpoint, tmp_path, kind, file):
    (path,) = checkpoint(kind).glob(file)
    tensors = torch.load(path) if kind == NATIVE else load_file(path)
    head = torch.rand(256, 64, generator=torch.Generator().manual_seed(0))
    torch.save(tensors | {HEAD: head}, tmp_path / "pytorch_model.bin")
    shutil.copy(checkpoint(kind) / "config.json", tmp_path)
    assert_same(load(tmp_path), load(checkpoint(kind)) | {HEAD: head})


def test_an_equal_head_in_another_dtype_stays_tied(checkpoint, tmp_path):
    folder = tied_copy(checkpoint("llama"), tmp_path / "tied")
    tensors = load_file(folder / "model.safetensors")
    tensors[EMBEDDING] = tensors[EMBEDDING].bfloat16()
    save_file(tensors | {HEAD: tensors[EMBEDDING].float()}, folder / "model.safetensors")
    decoder = engine_of(make_llm(folder)).executor.worker.model.decoder
    assert decoder.head is decoder.embedding


def test_with_fp8_on_loading(checkpoint, tmp_path):
    tied = tied_copy(checkpoint("llama"), tmp_path / "tied")
    assert logprobs(tied, quantization="fp8") == logprobs(checkpoint("llama"), quantization="fp8")


@pytest.mark.parametrize("head_in_fp8", [False, True])
def test_in_an_fp8_checkpoint(checkpoint, tmp_path, head_in_fp8):
    untied, _ = write_fp8(
        checkpoint("llama"),
        tmp_path / "fp8",
        compressed_tensors(ignore=() if head_in_fp8 else ["lm_head"]),
        chosen=lambda name, tensor: is_matrix(name, tensor) or (head_in_fp8 and name == HEAD),
    )
    assert logprobs(tied_copy(untied, tmp_path / "tied")) == logprobs(untied)


@pytest.mark.slow
def test_verify_agrees_with_transformers(checkpoint, tmp_path):
    report = run_verify(tied_copy(checkpoint("llama"), tmp_path / "tied"), "float32")
    assert report.reference.startswith("transformers")
    assert report.verdict == "match"
