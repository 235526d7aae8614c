"""Each rank compares its own rows of a weight that is stored twice, so together they miss none."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from stateline import ModelLoadError
from stateline.layers.weight import weights_of
from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, scored
from tests.internals import engine_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 3), (2, 2)])
def test_a_head_that_differs_on_one_rank_is_used(checkpoint, tmp_path, split_llm, tensor, stages):
    untied = shutil.copytree(checkpoint("llama"), tmp_path / "untied")
    tensors = load_file(untied / "model.safetensors")
    tensors[HEAD][:200] = tensors[EMBEDDING][:200]
    save_file(tensors, untied / "model.safetensors", {"format": "pt"})
    tied = edit_config(shutil.copytree(untied, tmp_path / "tied"), tie_word_embeddings=True)

    llm = split_llm(tied, tensor, pipeline_parallel_size=stages)
    assert_matches_oracle(untied, llm.generate(random_prompts(20), scored(3), use_tqdm=False))
    for worker in engine_of(llm).executor.workers if stages > 1 else ():
        decoder = worker.model.decoder
        tables = {decoder.embedding, decoder.head} & set(weights_of(decoder))
        held = sum(len(table.data) for table in tables)
        assert held == (decoder.pp_group.is_first or decoder.pp_group.is_last) * 256 // tensor


def test_one_value_that_differs_in_another_copy_is_found(checkpoint, tmp_path, split_llm):
    folder = shutil.copytree(checkpoint("bart"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    copy = tensors["model.encoder.embed_tokens.weight"] = tensors["model.shared.weight"].clone()
    copy[-1, -1] += 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelLoadError, match="different values"):
        split_llm(folder)
