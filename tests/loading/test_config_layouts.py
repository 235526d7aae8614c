"""A size that the config states is never replaced by a default, wherever a tool has put it."""

import json
import shutil

import pytest

from stateline import ModelLoadError
from stateline.layers.weight import weights_of
from stateline.models import build_model
from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families.delta_net import write_qwen
from tests.verify.faults import run_verify


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def shapes(config, overrides=None):
    weights = weights_of(build_model(config, overrides or {}).decoder)
    return [(weight.segments, weight.shape) for weight in weights]


def flat_copy(source, folder):
    names = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    return edit_config(shutil.copytree(source, folder), **names)


def test_a_flat_config_under_the_multimodal_name(tmp_path):
    saved = write_qwen("qwen3_5_moe_text", tmp_path / "saved")
    llm = make_llm(flat_copy(saved, tmp_path / "flat"))
    assert_matches_oracle(saved, llm.generate(random_prompts(20), scored(3)))


@pytest.mark.slow
def test_verify_reads_a_flat_config(tmp_path):
    saved = write_qwen("qwen3_5_moe_text", tmp_path / "saved")
    report = run_verify(flat_copy(saved, tmp_path / "flat"), "float32")
    assert report.reference.startswith("transformers")
    assert report.verdict == "match"


@pytest.mark.parametrize("kind", ["qwen3_5", "mllama"])
@pytest.mark.parametrize("left", [{}, {"text_config": None}, {"text_config": {"dtype": "float32"}}])
def test_a_flat_config_is_read_as_the_nested_one(checkpoint, kind, left):
    nested = config_of(checkpoint(kind))
    flat = nested["text_config"] | {k: v for k, v in nested.items() if k != "text_config"} | left
    assert shapes(flat) == shapes(nested)
    assert shapes(flat, {"num_hidden_layers": 2}) == shapes(nested, {"num_hidden_layers": 2})


def test_a_nested_config_under_the_text_models_name(checkpoint):
    nested = config_of(checkpoint("qwen3_5"))
    assert shapes(nested | {"architectures": ["Qwen3_5ForCausalLM"]}) == shapes(nested)


def test_sizes_in_a_section_that_the_architecture_lacks_are_refused(checkpoint):
    config = {"architectures": ["LlamaForCausalLM"], "text_config": config_of(checkpoint("llama"))}
    with pytest.raises(ModelLoadError, match="the sizes are inside text_config"):
        build_model(config, {})
