"""`stateline verify` as it is typed."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline.errors import InvalidArgumentError
from stateline.tools.verify import verification
from stateline.tools.verify.prompt_file import read_prompt_file
from tests.api.text_model import write_text_model
from tests.encoders import picture
from tests.verify import faults

QUICK = ("--device", "cpu", "--dtype", "float32", "--max-tokens", 2)


def test_a_mismatch_as_a_table_and_a_plot(stateline, checkpoint, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    folder = write_text_model(checkpoint("bamba"), tmp_path / "model")
    faults.plant(monkeypatch, faults.transposed_weight)
    run = stateline("verify", folder, *QUICK, "--prompt", "Mine", "--plot", tmp_path / "errors.png")
    assert run.status == 1
    assert "Verdict: mismatch. The first layer that is off is layer 1 (Attention" in run.out
    assert "Corrected: Mamba-2's gated norm" in run.out
    assert "not a tie\n  engine     margin" in run.out
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_the_reference_ignores_gpu_kernels_that_are_installed(checkpoint, tmp_path):
    """In a process of its own, since transformers looks for them only once."""
    (tmp_path / "causal_conv1d.py").write_text("raise SystemExit('It was imported.')")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    # Without the garbage collector, transformers imports in two thirds of the time.
    program = "import gc, runpy; gc.disable(); runpy.run_module('stateline', run_name='__main__')"
    command = [sys.executable, "-c", program, "verify", checkpoint("mamba2"), *map(str, QUICK)]
    env = {**os.environ, "PYTHONPATH": paths}
    run = subprocess.run([*command, "--json"], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["reference"].startswith("transformers")  # and nothing else
    assert "Running the reference" in run.stderr


def test_json_with_no_tokenizer_and_other_flags(stateline, checkpoint, tmp_path):
    (tmp_path / "own.jsonl").write_text("[5, 6, 7]\n")
    same, other = "--attention-backend torch", """--hf-overrides '{"rope_theta": 20}'"""
    flags = ["--prompts", tmp_path / "own.jsonl", "--against", same, "--against", other]
    run = stateline("verify", checkpoint("llama"), *QUICK, "--json", *flags)
    report = json.loads(run.out)
    checks = {check["name"]: check for check in report["checks"]}
    assert (run.status, report["verdict"], report["first_bad_layer"]) == (1, "mismatch", None)
    assert [name for name in checks if checks[name]["verdict"] == "mismatch"] == [
        f"against {other}"
    ]
    assert checks[f"against {same}"]["verdict"] == "match"
    assert (checks["graphs"]["verdict"], checks["graphs"]["note"]) == ("skipped", "they need a GPU")


@pytest.mark.slow
def test_the_users_image(stateline, checkpoint, tmp_path):
    picture(40, 20).save(tmp_path / "own.jpg")
    run = stateline("verify", checkpoint("mllama"), *QUICK, "--image", tmp_path / "own.jpg")
    assert run.status == 0
    assert "encoder" in run.out
    refused = stateline("verify", checkpoint("llama"), *QUICK, "--image", tmp_path / "own.jpg")
    assert "on text only" in refused.err
    no_images = """--limit-mm-per-prompt '{"image": 0}'"""
    refused = stateline("verify", checkpoint("mllama"), *QUICK, "--against", no_images)
    assert "has no room for the prompts or their images" in refused.err


def test_no_room_for_the_reference_is_no_match(stateline, checkpoint, monkeypatch):
    events = []
    monkeypatch.setattr(verification, "release_memory", lambda: events.append("released"))
    monkeypatch.setattr(verification, "free_bytes", lambda _: events.append("counted") or 1000)
    run = stateline("verify", checkpoint("llama"), *QUICK, "--json")
    report = json.loads(run.out)
    assert (run.status, report["verdict"]) == (3, "unverified")
    assert "The reference needs" in report["reason"]
    assert events[:2] == ["released", "counted"]  # or the last engine's memory would seem used


@pytest.mark.slow
def test_a_checkpoint_of_nan_is_no_match(stateline, checkpoint, tmp_path):
    file = shutil.copytree(checkpoint("llama"), tmp_path / "model") / "model.safetensors"
    save_file(load_file(file) | {"model.norm.weight": torch.full([64], torch.nan)}, file)
    run = stateline("verify", file.parent, *QUICK)
    assert run.status == 3
    assert "Verdict: unverified. The reference itself gives NaN" in run.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--against", "--dtyp float16"], "In --against: No such option"),
        (["--against", "--dtype int4"], "dtype must be one of"),
        (["--against", "--tokenizer 'open"], "In --against: No closing quotation"),
        (["--against", ""], "--against is empty"),
        (["--max-tokens", 1, "--against", "--max-model-len 64"], "has no room for the prompts"),
        (["--plot", "errors"], "End it in .png"),
        (["--plot", "absent/errors.png"], "There is no folder absent"),
        (["--prompt", "Text", "--skip-tokenizer-init"], "needs a tokenizer"),
    ],
)
def test_mistakes(stateline, checkpoint, flags, message):
    if "--plot" in flags:
        pytest.importorskip("matplotlib")
    run = stateline("verify", checkpoint("llama"), *flags)
    assert (run.status, run.out) == (1, "")
    assert message in run.err


def test_a_missing_extra_is_explained(stateline, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "stateline.tools.verify.plot", raising=False)
    monkeypatch.delattr("stateline.tools.verify.plot", raising=False)
    assert "pip install matplotlib" in stateline("verify", "any", "--plot", "a.png").err


def test_prompt_files(tmp_path):
    text, lines = tmp_path / "own.txt", tmp_path / "own.jsonl"
    text.write_bytes(b"\xef\xbb\xbfOne\r\n\r\n[2]\r\n")
    lines.write_bytes(b'\xef\xbb\xbf"One\\n"\r\n[2]\r\n{"prompt": "Three"}')
    assert read_prompt_file(text) == ["One", "[2]"]
    assert read_prompt_file(lines) == ["One\n", {"prompt_token_ids": [2]}, {"prompt": "Three"}]
    for content, message in [("{", "Can't read the prompts"), ("\n", "has no prompts")]:
        lines.write_text(content)
        with pytest.raises(InvalidArgumentError, match=message):
            read_prompt_file(lines)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own.JSONL", '"One"\n{"task_id": 7, "prompt": "Two"}\n'),
        ("own.ndjson", '"One"\n{"prompt": "Two"}'),
        ("own.json", '[\n  "One",\n  {\n    "prompt": "Two"\n  }\n]\n'),
    ],
)
def test_json_is_never_taken_for_text(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_prompt_file(tmp_path / name) == ["One", {"prompt": "Two"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("own.jsonl", b'"One"\n\nThree\n', "line 3 .Expecting value"),
        ("own.jsonl", b'"One"\n{"question": "Two"}', 'line 2 .found {"question"'),
        ("own.json", b'"One"\n"Two"', "a .json file is one list"),
        ("own.json", b"[]", "has no prompts"),
        ("own.txt", "One".encode("utf-16"), "Save them as UTF-8"),
    ],
)
def test_a_bad_prompt_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidArgumentError, match=message):
        read_prompt_file(tmp_path / name)
