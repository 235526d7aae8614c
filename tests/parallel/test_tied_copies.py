"""Each rank compares its own rows of a weight that is stored twice, so together they miss none."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from stateline import ModelLoadError
from tests.checkpoints import edit_config
from tests.engine.parity import make_llm


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_one_value_that_differs_is_found(checkpoint, tmp_path, ranks):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelLoadError, match="different values"):
        make_llm(edit_config(folder, tie_word_embeddings=True), tensor_parallel_size=ranks)
