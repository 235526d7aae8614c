"""Programs like vLLM's examples: with the import changed, and with the opt-in package."""

import re
import runpy
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.forking import ForkedEngine, engines_from
from tests.server.running import Server
from tests.test_install import CHECKOUT, OFFLINE, PIP, git_url, run, wheel

PROGRAMS = Path(__file__).parent / "programs"
OUTPUTS = {
    "generate": r"'Hello, my name is': 8 tokens\n\[.*\]\n'The future of AI is': 8 tokens\n\[.*\]\n",
    "score_tokens": r"\[6, 7, 8, 9\] .*\n\[5, 6, 7\] .*\n\[98, 99, 100, 101\] .*\n",
    "speculate": "12 tokens, in order: True\nAccepted some: True\nPositions: 2\n",
    "stream": "The deltas add up: True\nFinished by abort\n",
    "structured_chat": "A label: True\nababab\n",
}


def with_our_import(name, folder):
    source = (PROGRAMS / f"{name}.py").read_text()
    (changed := folder / f"{name}.py").write_text(source.replace("from vllm", "from stateline"))
    return changed


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_program_runs_with_only_its_import_changed(name, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, "--model", str(folder)])
    with engines_from(ForkedEngine):
        runpy.run_path(with_our_import(name, tmp_path), run_name="__main__")
    assert re.fullmatch(OUTPUTS[name], capsys.readouterr().out)


class Environment:
    """A virtual environment with both packages, which borrows this one's dependencies."""

    def __init__(self, folder, requirements):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv", cwd=folder)
        (self.site,) = folder.glob("venv/lib/*/site-packages")
        (self.site / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.variables = {"PYTHONPATH": "", "PATH": f"{self.bin}:/usr/bin:/bin"}
        self.python("-m", "pip", "install", "--ignore-installed", *OFFLINE, *requirements)

    def run(self, command, *arguments, **variables):
        return run(self.bin / command, *arguments, cwd=self.folder, **self.variables | variables)

    def python(self, *arguments, **variables):
        return self.run("python", *arguments, **variables)


def from_wheels(folder):
    source = shutil.copytree(CHECKOUT / "stateline-as-vllm", folder / "opt-in")
    run(*PIP, "wheel", *OFFLINE, source, cwd=folder)
    return wheel(folder), *folder.glob("stateline_as_vllm-*.whl")


def from_git(folder):
    return git_url(folder), f"{git_url(folder)}#subdirectory=stateline-as-vllm"


@pytest.fixture(scope="module", params=[from_wheels, from_git])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    return Environment(folder, request.param(folder))


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_program_runs_unchanged_with_the_opt_in_package(installed, name, folder):
    assert re.fullmatch(OUTPUTS[name], installed.python(PROGRAMS / f"{name}.py", "--model", folder))


@pytest.mark.slow
def test_frameworks_find_a_version_and_no_module_that_is_missing(installed):
    probe = """if True:
        import importlib.metadata, importlib.util, stateline, vllm
        assert stateline.__file__.startswith(__import__("sys").prefix)
        assert vllm.sampling_params.SamplingParams is stateline.SamplingParams
        assert not importlib.util.find_spec("vllm.config") and not hasattr(vllm, "config")
        print(vllm.__version__, importlib.metadata.version("vllm"))
    """
    assert installed.python("-c", probe) == "0.36.0 0.36.0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["vllm"], ["python", "-m", "vllm.entrypoints.openai.api_server"]], ids=" ".join
)
def test_a_charts_command_serves(installed, command, folder, tmp_path):
    class ChartsServer(Server):
        def _start(self, arguments):
            program, *words = [*command, *arguments[len(command) > 1 :]]
            with self.log.open("w") as file:
                words = [installed.bin / program, *words]
                return subprocess.Popen(words, stderr=file, env=installed.variables, cwd=tmp_path)

    installed.run("stateline-as-vllm")
    with ChartsServer(tmp_path / "log", "--model", folder, "--enable-request-id-headers") as server:
        assert server.send("/v1/completions", {"prompt": "Hi"})[0] == 200


@pytest.mark.slow
def test_a_real_vllm_is_neither_hidden_nor_overwritten(installed, tmp_path):
    (record,) = installed.site.glob("stateline_as_vllm-*.dist-info/RECORD")
    assert not re.search(r"(^|/)vllm[/,]", record.read_text(), re.MULTILINE)

    installed.run("stateline-as-vllm")
    files = {
        "vllm/__init__.py": "def main(): print('real')",
        "vllm-9.dist-info/METADATA": "Name: vllm\nVersion: 9",
        "vllm-9.dist-info/entry_points.txt": "[console_scripts]\nvllm = vllm:main",
        "bin/vllm": "real",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    real = {"PYTHONPATH": str(tmp_path)}
    probe = """if True:
        import importlib.metadata, importlib.util, vllm
        vllm.main()
        print(importlib.metadata.version("vllm"), importlib.util.find_spec("vllm.inputs"))
    """
    assert installed.python("-c", probe, **real) == "real\n9 None\n"
    assert installed.run("vllm", **real) == "real\n"
    with pytest.raises(AssertionError, match="vLLM is installed here"):
        installed.run("stateline-as-vllm", tmp_path, **real)
    with pytest.raises(AssertionError, match="File exists"):
        installed.run("stateline-as-vllm", tmp_path / "bin", PATH="")
    (tmp_path / "bin" / "vllm").chmod(0o755)
    with pytest.raises(AssertionError, match="would be hidden"):
        installed.run("stateline-as-vllm", tmp_path / "vllm", PATH=str(tmp_path / "bin"))
    assert (tmp_path / "bin" / "vllm").read_text() == "real"
