"""A size that the config states is never replaced by a default, wherever a tool has put it."""

import json
import shutil

import pytest

from tests.checkpoints import edit_config, random_prompts
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.families.delta_net import write_qwen
from tests.models.configs import assert_refused
from tests.verify.faults import run_verify


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def answer(tmp_path):
    """Dummy weights are drawn by name and shape, so only the same model gives the same answer."""

    def of_config(config, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        llm = make_llm(tmp_path, load_format="dummy", hf_overrides=overrides)
        (result,) = llm.generate(random_prompts(5), scored(1), use_tqdm=False)
        return llm.facts.weight_bytes, result.prompt_logprobs

    return of_config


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
def test_a_flat_config_is_read_as_the_nested_one(checkpoint, answer, kind, left):
    nested = config_of(checkpoint(kind))
    flat = nested["text_config"] | {k: v for k, v in nested.items() if k != "text_config"} | left
    assert answer(flat) == answer(nested)
    assert answer(flat, {"num_hidden_layers": 2}) == answer(nested, {"num_hidden_layers": 2})


def test_a_nested_config_under_the_text_models_name(checkpoint, answer):
    nested = config_of(checkpoint("qwen3_5"))
    assert answer(nested | {"architectures": ["Qwen3_5ForCausalLM"]}) == answer(nested)


def test_sizes_in_a_section_that_the_architecture_lacks_are_refused(checkpoint):
    config = {"architectures": ["LlamaForCausalLM"], "text_config": config_of(checkpoint("llama"))}
    assert_refused(config, "the sizes are inside text_config")
