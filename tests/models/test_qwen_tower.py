"""Qwen3.5's vision tower: the ways to run without it, and its settings."""

import json
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from stateline import InvalidArgumentError, ModelLoadError
from tests.checkpoints import edit_config, random_prompts
from tests.encoders import IMAGE, mllama_oracle
from tests.engine.parity import (
    assert_matches,
    make_llm,
)
from tests.internals import worker_of
from tests.models.test_qwen_images import CAT, DOG, PARAMS, checked
from tests.parallel.threads import split_llm
from tests.quantization import packing
from tests.quantization.checkpoints import is_matrix
from tests.qwen_images import (
    image_prompts,
    with_images,
    write_seeing_qwen,
)
from tests.verify.faults import run_verify

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3_5_images")


@pytest.fixture(scope="module")
def llm(folder):
    return make_llm(folder)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


# Without the tower


def drop_the_processor(folder):
    (folder / "preprocessor_config.json").unlink()


def drop_the_tower(folder):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (None, {"language_model_only": True}, ", since language_model_only is set"),
        (None, {"limit_mm_per_prompt": {"image": 0}}, ", since limit_mm_per_prompt allows no"),
        (drop_the_tower, {}, ", since the checkpoint has no vision tower"),
        (drop_the_processor, {}, ", since .* no preprocessor"),
        (partial(edit_config, remove=["vision_config"]), {}, r"\."),
        (partial(edit_config, architectures=["Qwen3_5ForCausalLM"]), {}, r"\."),
    ],
)
def test_text_is_served_without_the_tower(llm, folder, copy, change, arguments, reason):
    if change:
        change(copy)
    blind = make_llm(copy, **arguments)
    tensors = load_file(folder / "model.safetensors")
    tower = sum(tensor.nbytes for name, tensor in tensors.items() if "visual" in name)
    assert blind.facts.weight_bytes == llm.facts.weight_bytes - tower
    assert blind.image_token_id is None and worker_of(blind).model.decoder.encoder is None
    checked(blind, folder, with_images([1, IMAGE, 2]))
    with pytest.raises(InvalidArgumentError, match=f"on text only{reason}"):
        blind.generate(with_images([IMAGE], CAT), PARAMS)


@slow
@pytest.mark.parametrize("change", [drop_the_tower, drop_the_processor])
def test_verify_compares_the_text_of_a_model_without_its_tower(copy, change):
    change(copy)
    report = run_verify(copy, "float32")
    assert report.verdict == "match" and report.reference.startswith("transformers")


@pytest.mark.parametrize("prefix", ["visual.", "model.language_model.visual."])
def test_the_tower_loads_under_the_prefixes_that_trainers_give_it(folder, copy, prefix):
    tensors = load_file(copy / "model.safetensors")
    renamed = {name.replace("model.visual.", prefix): each for name, each in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, copy / "model.safetensors", {"format": "pt"})
    checked(make_llm(copy), folder, with_images([1, IMAGE], DOG))


def test_a_part_of_a_tower_is_an_error(copy):
    tensors = load_file(copy / "model.safetensors")
    del tensors["model.visual.pos_embed.weight"]
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelLoadError, match=r"1 missing: visual\.pos_embed"):
        make_llm(copy)


def test_language_model_only_serves_mllama_too(checkpoint):
    folder, (prompt,) = checkpoint("mllama"), random_prompts(9)
    blind = make_llm(folder, language_model_only=True)
    assert worker_of(blind).model.decoder.encoder is None
    (result,) = blind.generate(prompt, PARAMS, use_tqdm=False)
    assert_matches(partial(mllama_oracle, folder, prompt), result)


# Configs


@pytest.mark.parametrize(
    ("areas", "tokens"),
    [({"max_pixels": 100}, 6), ({"size": {"shortest_edge": 1536, "longest_edge": 1536}}, 96)],
)
def test_mm_processor_kwargs_replace_the_files_areas(folder, copy, areas, tokens):
    """The second is beyond the file's limit, so the tower and the arena must be sized by it."""
    path = copy / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | areas))
    llm = make_llm(folder, mm_processor_kwargs=areas, limit_mm_per_prompt={"image": 1})
    assert len(checked(llm, copy, with_images([IMAGE, 1], CAT)).prompt_token_ids) == tokens + 1


@pytest.mark.parametrize(
    ("kind", "given", "complaint"),
    [
        ("qwen3_5_images", {"fps": 2}, "doesn't take 'fps'"),
        ("qwen3_5_images", {"size": {"height": 8}}, "doesn't take 'height'"),
        ("qwen3_5_images", {"max_pixels": 0}, "max_pixels'] must be"),
        ("qwen3_5_images", {"max_pixels": 20}, r"min_pixels \(32\) is above"),
        ("mllama", {"max_pixels": 100}, "tiles have a fixed size"),
    ],
)
def test_mm_processor_kwargs_that_cannot_be_obeyed_are_refused(checkpoint, kind, given, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        make_llm(checkpoint(kind), mm_processor_kwargs=given)


@slow
def test_verify_gives_transformers_the_same_areas(folder):
    report = run_verify(folder, "float32", mm_processor_kwargs={"max_pixels": 100})
    assert report.verdict == "match" and report.layers[0].name == "encoder"


@pytest.mark.parametrize(
    "tower",
    [
        {"hidden_act": "gelu", "num_heads": 3, "num_position_embeddings": 1},
        pytest.param({"hidden_act": "silu", "temporal_patch_size": 1}, marks=slow),
    ],
)
def test_the_towers_options(tmp_path, tower):
    """Three heads stay whole on two ranks."""
    folder = write_seeing_qwen("qwen3_5", tmp_path, tower)
    checked(split_llm(folder), folder, *image_prompts(30))


@slow
def test_images_under_yarn(folder, copy):
    """This is how Qwen's recipes lengthen the context."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    longer = {"rope_parameters": text["rope_parameters"] | yarn}
    llm = make_llm(folder, hf_overrides={"text_config": longer})
    checked(llm, edit_config(copy, text_config=text | longer), *image_prompts(90))


def test_the_towers_theta_is_obeyed(folder):
    """Each axis has six frequencies."""
    rope = {"rope_type": "axial", "rope_theta": 16.0}
    llm = make_llm(folder, hf_overrides={"vision_config": {"rope_parameters": rope}})
    assert worker_of(llm).model.decoder.encoder.rope_angles.frequencies[3] == 0.25


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("vision_config", "deepstack_visual_indexes", [1]),
        ("vision_config", "hidden_act", "relu"),
        ("vision_config", "in_channels", 1),
        ("vision_config", "head_dim", 16),
        ("vision_config", "out_hidden_size", 32),
        ("vision_config", "num_position_embeddings", 24),
        ("vision_config", "rope_parameters", {"rope_type": "yarn"}),
        ("text_config", "rope_parameters", {"mrope_interleaved": False}),
        ("text_config", "rope_parameters", {"mrope_section": [4, 4]}),
    ],
)
def test_a_key_that_would_change_an_images_result_is_refused(copy, section, key, value):
    config = json.loads((copy / "config.json").read_text())
    edit_config(copy, **{section: config[section] | {key: value}})
    with pytest.raises(ModelLoadError, match=next(iter(value)) if isinstance(value, dict) else key):
        make_llm(copy)
    assert make_llm(copy, language_model_only=True).facts.text_only_because


@slow
@pytest.mark.parametrize("with_tower", [False, True])
def test_a_quantized_checkpoint_on_two_ranks(tmp_path, with_tower):
    """They would cut the groups of the tower's MLP, as they would its published 4,304 channels."""
    source = write_seeing_qwen("qwen3_5", tmp_path / "source", {"intermediate_size": 136})

    def chosen(name, tensor):
        return is_matrix(name, tensor) and (with_tower or "visual" not in name)

    folder, twin = packing.write(source, tmp_path, *packing.FORMATS["gptq"][:2], chosen)
    checked(split_llm(folder), twin, *image_prompts(30))
