"""Installing: what users are told to run, and the package with the checkout out of reach."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stateline import LLM, SamplingParams
from tests.api.text_model import SMALL, write_text_model

CHECKOUT = Path(__file__).parents[1]
FOLDERS = [".ci", "benchmarks", "docs", "src", "stateline-as-vllm", "tests"]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
# An installer's command with our name among its arguments. A path, or `name @ URL`, is no name.
INSTALLS_BY_NAME = re.compile(
    r"""\b(?:pip[3x]?|uv|uv tool|poetry|conda) (?:install|add) +(?:[-\w'"=<>.\[\],]+ +){0,4}?"""
    r"""['"]*stateline(?![-\w/(]|(?:\[[^]]*\])? ?@)"""
)


def test_nobody_is_told_to_install_stateline_by_name():
    """It isn't on PyPI, so that name would fetch a stranger's package."""
    for words in "'stateline[ray]'", "stateline", '-U torch "stateline>=1"':
        assert INSTALLS_BY_NAME.search("pip install " + words)
    for words in "'.[ray]'", "./stateline", "ray\nstateline serve", "'stateline[ray] @ file:///s'":
        assert not INSTALLS_BY_NAME.search("pip install " + words)

    # Not through git, which a copy of the tree may lack. Other folders are venvs and caches.
    paths = [*CHECKOUT.iterdir()]
    for folder in FOLDERS:
        paths += (CHECKOUT / folder).rglob("*")
    files = [path for path in paths if path.is_file() and path.suffix != ".pyc"]
    assert CHECKOUT / "docs" / "scaling.md" in files
    found = [path for path in files if INSTALLS_BY_NAME.search(path.read_text("latin-1"))]
    assert found == []


def run(*command: str | Path, cwd: Path, **environment: str) -> str:
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def wheel(folder: Path) -> str:
    """Built from a copy, since a build leaves files beside its source."""
    source = folder / "source"
    shutil.copytree(CHECKOUT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    run(*PIP, "wheel", *OFFLINE, source, cwd=folder)
    (built,) = folder.glob("stateline-*.whl")
    return str(built)


def git_url(_: Path) -> str:
    """This installs the last commit, and so notices a file that was never added."""
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_the_installed_command_generates(checkpoint, tmp_path, requirement):
    target = tmp_path / "target"
    run(*PIP, "install", *OFFLINE, "--target", target, requirement(tmp_path), cwd=tmp_path)
    installed = {"cwd": tmp_path, "PYTHONPATH": str(target)}
    origin = run(sys.executable, "-c", "import stateline; print(stateline.__file__)", **installed)
    assert Path(origin.strip()).is_relative_to(target)

    model = write_text_model(checkpoint("bamba"), tmp_path / "model")
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    flags += ["--temperature=0", "--max-tokens=8", "--ignore-eos"]
    out = run(target / "bin" / "stateline", "generate", model, "Hi", *flags, **installed)
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    assert out == LLM(model, **SMALL).generate("Hi", greedy)[0].outputs[0].text + "\n"
