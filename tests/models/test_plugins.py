"""Models from outside the package, with the very example of docs/adding-a-model.md."""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest

import stateline
from stateline import InvalidArgumentError, ModelLoadError, register_model
from tests.checkpoints import random_prompts, write_model
from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.frontend.tiny_model import TINY

GUIDE = (Path(__file__).parents[2] / "docs" / "adding-a-model.md").read_text()
BUILDER, REGISTRATION, PYPROJECT = re.findall(r"```\w+\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder of installed packages, which is forgotten after the test."""
    monkeypatch.setattr("stateline.config.plugins.registered", {})
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_gemma.py").write_text(BUILDER)
    yield tmp_path
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    folder = tmp_path_factory.mktemp("gemma")
    return write_model("gemma", folder, num_hidden_layers=2, intermediate_size=96, **sizes)


@pytest.fixture
def facts_of(site):
    """Start a tiny model of the named architecture."""

    def start(architecture, **changes):
        config = TINY | {"architectures": [architecture], "head_dim": 16, "num_key_value_heads": 1}
        (site / "config.json").write_text(json.dumps(config | changes))
        return make_llm(site, load_format="dummy").facts

    return start


def install(site, package, builders, group="stateline.models"):
    """Writes what pip would."""
    info = site / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = [f"{name} = {builder}" for name, builder in builders.items()]
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))


def assert_runs(llm, folder):
    assert_matches_oracle(folder, llm.generate(random_prompts(30, 5), scored(8), use_tqdm=False))


def test_the_example_through_register_model(site, gemma, monkeypatch):
    # The example's hub model is replaced by a tiny one.
    monkeypatch.setitem(vars(stateline), "LLM", lambda _: make_llm(gemma, max_num_batched_tokens=7))
    script = {}
    exec(REGISTRATION, script)
    assert_runs(script["llm"], gemma)


def test_the_example_through_an_entry_point(site, gemma):
    ((group, builders),) = tomllib.loads(PYPROJECT)["project"]["entry-points"].items()
    install(site, "my_gemma", builders, group)
    assert_runs(make_llm(gemma), gemma)


def test_the_guide_lists_every_public_name():
    from stateline import authoring

    public = GUIDE.partition("## What is public")[2]
    assert [name for name in authoring.__all__ if f"`{name}`" not in public] == []


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (None, "ModuleNotFoundError"),
        ("def build(:", "SyntaxError"),
        ("", "AttributeError.*build"),
        ("def build(config): return 1 / 0", "ZeroDivisionError"),
        ("def build(config): pass", "returned NoneType instead of a Blueprint"),
    ],
)
def test_a_broken_plug_in_is_named_and_stops_no_other_model(site, facts_of, source, problem):
    if source is not None:
        (site / "broken.py").write_text(source)
    install(site, "broken", {"Mine": "broken:build", "Other": "my_gemma:build"})
    with pytest.raises(ModelLoadError, match=f"plug-in for Mine, broken:build, .*{problem}"):
        facts_of("Mine")
    assert facts_of("Other").architecture == "Other"
    assert facts_of("LlamaForCausalLM").architecture == "LlamaForCausalLM"


def test_a_bad_config_is_not_blamed_on_the_plug_in(facts_of):
    register_model("Mine", "my_gemma:build")
    with pytest.raises(ModelLoadError, match=r"^In the model's config, hidden_size is 0"):
        facts_of("Mine", hidden_size=0)


def test_a_call_replaces_a_built_in_model_and_an_entry_point_does_not(site, facts_of):
    built_in = facts_of("LlamaForCausalLM")
    install(site, "rival", {"LlamaForCausalLM": "my_gemma:build"})
    assert facts_of("LlamaForCausalLM") == built_in
    register_model("LlamaForCausalLM", "my_gemma:build")
    assert facts_of("LlamaForCausalLM").weight_bytes < built_in.weight_bytes  # its head is tied


def test_rival_packages_are_named_and_a_call_chooses(site, facts_of):
    install(site, "first", {"Mine": "first:build"})
    install(site, "second", {"Mine": "second:build"})
    with pytest.raises(ModelLoadError, match="first:build, second:build"):
        facts_of("Mine")
    register_model("Mine", "my_gemma:build")
    assert facts_of("Mine").architecture == "Mine"


def test_plug_ins_are_among_the_choices_for_an_unknown_architecture(site, facts_of):
    install(site, "installed", {"Installed": "installed:build"})
    register_model("Registered", "registered:build")
    with pytest.raises(ModelLoadError, match=r"doesn't run Mine.*Installed.*Registered"):
        facts_of("Mine")


@pytest.mark.parametrize(
    ("architecture", "builder"), [("", "a:b"), (None, "a:b"), ("Mine", "a.b"), ("Mine", print)]
)
def test_a_malformed_registration_is_refused_at_once(architecture, builder):
    with pytest.raises(InvalidArgumentError, match="must be a"):
        register_model(architecture, builder)
