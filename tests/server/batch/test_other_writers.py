"""`run-batch` loses no row to a second run, or to a change of its output."""

from pathlib import Path

import pytest

from stateline.errors import ModelLoadError
from tests.server.batch.running import VERSION_1_ANSWERS, command, line, prompts


@pytest.mark.parametrize("name", ["out.jsonl", "link"])
def test_a_second_run_is_refused_and_changes_nothing(batch, tmp_path, name):
    batch.write(line("bad"))
    batch.run()
    batch.target.write_bytes(batch.target.read_bytes() + VERSION_1_ANSWERS[0])  # so it's rewritten
    (tmp_path / "link").symlink_to(batch.target)

    logs = []
    batch.meanwhile(lambda: logs.append(batch.refuse("-o", tmp_path / name)), "Say 5")
    batch.write(*prompts(range(10)))
    assert [row["error"] for row in batch.run()] == [None] * 11
    assert "Another run is writing" in logs[0]


def test_a_second_process_is_refused_before_its_model_is_looked_at(batch):
    runs = []
    batch.meanwhile(
        lambda: runs.append(command("./mistyped/", batch.source, batch.target).wait(120)), "Say 5"
    )
    batch.write(*prompts(range(10)))
    assert [row["error"] for row in batch.run()] == [None] * 10
    assert runs == [1] and "Another run is writing" in batch.target.with_name("log").read_text()


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_an_output_that_is_deleted_or_emptied_fails_the_run(batch, change):
    batch.write(*prompts(range(10)))
    batch.meanwhile(lambda: change(batch.target), "Say 8")
    assert "Another program moved or changed" in batch.fail()
    assert len(batch.run()) == 10


def test_a_model_that_cant_load_costs_no_row(batch, monkeypatch):
    def unloadable(_):
        raise ModelLoadError("It doesn't load.")

    batch.write(line("a", prompt="Hi"), line("bad"))
    batch.run()
    monkeypatch.setattr("stateline.entrypoints.server.batch.batch_runner.AsyncEngine", unloadable)
    assert "doesn't load" in batch.refuse("--seed", 1, "--replace-stale")
