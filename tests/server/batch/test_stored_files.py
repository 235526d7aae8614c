"""`run-batch` resumes from old, odd and cut results, and overwrites nothing else."""

import json
import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.batch.running import (
    VERSION_1,
    VERSION_1_ANSWERS,
    VERSION_1_ROWS,
    line,
    prompts,
    rows_of,
)


def test_a_file_of_version_1_resumes(batch, disk):
    shutil.copy(VERSION_1 / "results.jsonl", batch.target)
    batch.target.chmod(0o640)
    requests = (VERSION_1 / "requests.jsonl").read_bytes()
    batch.source.write_bytes(requests.replace(b'"temperature": -1', b'"temperature": 1'))
    for flags in [], ["--replace-stale"]:
        outcomes = [(row["custom_id"], not row["error"]) for row in batch.run(*flags)]
        answered = [(name, True) for name in ("text", "too hot", "chat ж€", "scores")]
        assert outcomes == [*answered[:2], (None, False), *answered[2:]]
        stored = batch.target.read_bytes()
        assert (stored if disk == "roomy" else stored.lstrip()).startswith(
            b"".join(VERSION_1_ANSWERS)
        )
    assert batch.target.stat().st_mode & 0o777 == 0o640
    assert {path.name for path in batch.target.parent.iterdir()} == {
        "in.jsonl",
        "out.jsonl",
        "model",
    }


def edited(row, without=None, **changes):
    changed = {key: value for key, value in json.loads(row).items() if key != without} | changes
    return json.dumps(changed, sort_keys=True).encode() + b"\n"


# What happened to the rows for a, b and c, and which of them still count.
ODD_FILES = {
    "no error key": (lambda a, b, c: a + edited(b, without="error") + c, "abc"),
    "no response": (lambda a, b, c: a + edited(b, without="response") + c, "ac"),
    "status 500": (lambda a, b, c: a + b.replace(b'code":200', b'code":500') + c, "ac"),
    "trailing NULs": (lambda a, b, c: a + b + b"\0" * 5000, "ab"),
    "NULs for a line end": (lambda a, b, c: a + b[:-1] + b"\0" * 9, "ab"),
    "NULs in a row": (lambda a, b, c: a + b[:50] + b"\0" * 9000 + b[90:] + c, "ac"),
    "NULs before a row": (lambda a, b, c: a + b"\0" * 99 + c, "ac"),
    "only NULs": (lambda a, b, c: b"\0" * 99, ""),
    "joined to a cut file": (lambda a, b, c: a + b[:99] + c, "ac"),
    "no last line end": (lambda a, b, c: a + b[:-1], "ab"),
    "saved on Windows": (lambda *rows: b"\xef\xbb\xbf" + b"\r\n".join(rows), "abc"),
    "CRLF": (lambda *rows: b"".join(rows).replace(b"\n", b"\r\n"), "abc"),
}


@pytest.mark.parametrize("disk", ["roomy", "full"], indirect=True)
@pytest.mark.parametrize("kind", ODD_FILES)
def test_an_odd_file_resumes(batch, disk, kind):
    batch.write(*prompts("abc"))
    ids = {row["id"] for row in batch.run()}
    rows = sorted(batch.target.read_bytes().splitlines(True), key=lambda it: json.loads(it)["line"])
    damage, kept = ODD_FILES[kind]
    batch.target.write_bytes(damage(*rows))
    resumed = batch.run()
    outcomes = [(row["custom_id"], row["response"]["status_code"]) for row in resumed]
    assert outcomes == [("a", 200), ("b", 200), ("c", 200)]
    assert "".join(row["custom_id"] for row in resumed if row["id"] in ids) == kept


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Precious", "Line 1 of"),
        (b'{"id": 1, "text": "Precious"}\n', "Line 1 of"),
        (b"".join(VERSION_1_ROWS) + b"A note\n", "Line 6 of"),
        (b"".join(VERSION_1_ROWS).replace(b'"line":1', b'"line":one'), "Line 3 of"),
        (b"".join(VERSION_1_ROWS).decode().encode("utf-16"), "in UTF-8"),
        (edited(VERSION_1_ROWS[0], format_version=3), "Upgrade Stateline"),
    ],
    ids=["text", "other JSON", "a note", "a slip in editing", "UTF-16", "a later version"],
)
def test_another_file_is_never_overwritten(batch, content, message):
    batch.write(*prompts("a"))
    batch.target.write_bytes(content)
    assert message in batch.refuse("--replace-stale")


def test_the_input_is_never_overwritten(batch):
    batch.write(*prompts("a"))
    batch.target = batch.source
    assert "Name another file" in batch.refuse()


@settings(max_examples=60)
@given(st.lists(st.integers(0, 9000) | st.none(), max_size=6), st.integers(0, 8), st.integers(1))
def test_a_kill_while_rows_are_blanked_loses_no_answer(tmp_path_factory, errors, writes, cut):
    """Each number is the length of an error row, and each None is an answer."""
    from stateline.entrypoints.server.batch.results_file import ResultsFile

    path, answer = tmp_path_factory.getbasetemp() / "killed.jsonl", VERSION_1_ANSWERS[0]
    failed = VERSION_1_ROWS[0]
    rows = [answer if n is None else failed.replace(b"JSON", b"}" * n, 1) for n in errors]
    path.write_bytes(b"".join(rows) + answer[: cut % (len(answer) - 1)])
    left, write = iter(range(writes)), os.pwrite

    def until_killed(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        patch.setattr(os, "pwrite", until_killed)
        with suppress(KeyboardInterrupt), ResultsFile.open(path) as results:
            results.keep_only(results.answers)
    with ResultsFile.open(path) as results:
        results.keep_only(results.answers)
    assert path.read_bytes().splitlines(keepends=True) == [answer] * errors.count(None)


def test_a_disk_that_fills_leaves_whole_rows(batch):
    batch.write(*prompts(range(10)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status, log = batch.attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Can't write" in log and "A rerun will resume" in log
    first, rows = rows_of(batch.target), batch.run()
    assert first and all(row in rows for row in first) and len(rows) == 10


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named(batch):
    batch.write(line("bad"))
    assert "Error: Can't write /dev/full: No space" in batch.fail("-o", "/dev/full")
