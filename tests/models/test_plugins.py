"""Models from outside the package, with the very example of docs/adding-a-model.md."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import stateline
from stateline import InvalidArgumentError, ModelLoadError, register_model
from stateline.config import plugins
from stateline.models import build_model
from tests.checkpoints import random_prompts, write_model
from tests.engine.parity import assert_matches_oracle, make_llm, scored

GUIDE = (Path(__file__).parents[2] / "docs" / "adding-a-model.md").read_text()
BUILDER, REGISTRATION, PYPROJECT = re.findall(r"```\w+\n(.*?)```", GUIDE, re.DOTALL)
LLAMA = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
MINE = {"architectures": ["Mine"], "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder of installed packages, which is forgotten after the test."""
    monkeypatch.setattr(plugins, "registered", {})
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    folder = tmp_path_factory.mktemp("gemma")
    return write_model("gemma", folder, num_hidden_layers=2, intermediate_size=96, **sizes)


def install(site, package, builders, group=plugins.ENTRY_POINT_GROUP):
    """Writes what pip would."""
    info = site / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = [f"{name} = {builder}" for name, builder in builders.items()]
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))


def assert_runs(llm, folder):
    assert_matches_oracle(folder, llm.generate(random_prompts(30, 5), scored(8), use_tqdm=False))


def test_the_example_through_register_model(site, gemma, monkeypatch):
    (site / "my_gemma.py").write_text(BUILDER)
    # The example's hub model is replaced by a tiny one.
    monkeypatch.setitem(vars(stateline), "LLM", lambda _: make_llm(gemma, max_num_batched_tokens=7))
    script = {}
    exec(REGISTRATION, script)
    assert_runs(script["llm"], gemma)


def test_the_example_through_an_entry_point(site, gemma):
    (site / "my_gemma.py").write_text(BUILDER)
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
def test_a_broken_plug_in_is_named_and_stops_no_other_model(site, source, problem):
    if source is not None:
        (site / "broken.py").write_text(source)
    install(site, "broken", {"Mine": "broken:build", "Other": "stateline.models.llama:build"})
    with pytest.raises(ModelLoadError, match=f"plug-in for Mine, broken:build, .*{problem}"):
        build_model(MINE, {})
    assert build_model(MINE | {"architectures": ["Other"]}, {}).architecture == "Other"
    assert build_model(LLAMA, {}).architecture == "LlamaForCausalLM"


def test_a_bad_config_is_not_blamed_on_the_plug_in():
    register_model("Mine", "stateline.models.llama:build")
    with pytest.raises(ModelLoadError, match=r"^In the model's config, hidden_size is 0"):
        build_model(MINE | {"hidden_size": 0}, {})


def test_a_call_replaces_a_built_in_model_and_an_entry_point_does_not(site):
    install(site, "rival", {"LlamaForCausalLM": "stateline.models.qwen3:build"})
    assert build_model(LLAMA, {}).decoder.vocab_size == 32000
    register_model("LlamaForCausalLM", "stateline.models.qwen3:build")
    assert build_model(LLAMA, {}).decoder.vocab_size == 151936


def test_rival_packages_are_named_and_a_call_chooses(site):
    install(site, "first", {"Mine": "first:build"})
    install(site, "second", {"Mine": "second:build"})
    with pytest.raises(ModelLoadError, match="first:build, second:build"):
        build_model(MINE, {})
    register_model("Mine", "stateline.models.llama:build")
    assert build_model(MINE, {}).architecture == "Mine"


def test_plug_ins_are_among_the_choices_for_an_unknown_architecture(site):
    install(site, "installed", {"Installed": "installed:build"})
    register_model("Registered", "registered:build")
    with pytest.raises(ModelLoadError, match=r"doesn't run Mine.*Installed.*Registered"):
        build_model(MINE, {})


@pytest.mark.parametrize(
    ("architecture", "builder"), [("", "a:b"), (None, "a:b"), ("Mine", "a.b"), ("Mine", print)]
)
def test_a_malformed_registration_is_refused_at_once(architecture, builder):
    with pytest.raises(InvalidArgumentError, match="must be a"):
        register_model(architecture, builder)


def test_registering_imports_no_torch():
    script = (
        "import sys, stateline; stateline.register_model('Mine', 'mine:build'); "
        "sys.exit('torch' in sys.modules)"
    )
    source = Path(stateline.__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", script], cwd=source, check=False).returncode == 0
