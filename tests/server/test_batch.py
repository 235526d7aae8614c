import json
import subprocess
from pathlib import Path

import pytest

from tests.server.running import ENVIRONMENT, ON_CPU, STATELINE


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": body | {"max_tokens": 3}}
    return json.dumps(request).encode()


def run_batch(folder, source, target, **options):
    command = [*STATELINE, "run-batch", "-i", source, "-o", target, "--model", folder, *ON_CPU]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, **options)


def rows_of(target):
    return sorted(map(json.loads, target.read_text().splitlines()), key=lambda row: row["line"])


def test_bad_lines_become_rows_and_a_rerun_resumes(folder, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    chat = line("b", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}])
    lines = [line("a", prompt="Hi"), b"", chat, b'{"\xff', line("a", prompt="Again"), line("c")]
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))  # as Windows saves it
    assert "5/5" in run_batch(folder, source, target).stderr
    first = rows_of(target)
    kinds = [row["response"]["body"]["object"] for row in first[:2]]
    assert kinds == ["text_completion", "chat.completion"]
    assert [row["error"]["message"][:7] for row in first[2:]] == ["Line 4:", "Line 5:", "Line 6:"]

    source.write_bytes(b"\n".join([*lines[:3], line("c", prompt="Mended")]))
    target.write_bytes(target.read_bytes() + b'{"id":"batch_req_1","cust')  # killed mid-row
    assert run_batch(folder, source, target).returncode == 0
    *kept, added = rows_of(target)
    assert kept == first[:2] and (added["custom_id"], added["error"]) == ("c", None)


def test_joined_files_may_come_through_a_pipe_and_go_through_a_link(folder, tmp_path):
    link, target = tmp_path / "link", tmp_path / "out.jsonl"
    target.touch()
    link.symlink_to(target)
    text = "".join(f"\ufeff{line(name, prompt='Hi').decode()}\n" for name in "ab")
    run_batch(folder, "/dev/stdin", link, input=text)
    outcomes = [(row["custom_id"], row["error"]) for row in rows_of(target)]
    assert outcomes == [("a", None), ("b", None)] and link.is_symlink()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named(folder):
    run = run_batch(folder, "/dev/stdin", "/dev/full", input="{}")
    assert run.returncode == 1 and "Error: Can't write /dev/full: No space" in run.stderr


def test_another_file_is_never_overwritten(folder, tmp_path):
    source, notes = tmp_path / "in.jsonl", tmp_path / "notes.txt"
    source.write_bytes(line("a", prompt="Hi"))
    notes.write_text("Precious")
    for target in (source, notes):
        before = target.read_bytes()
        assert "Name another file" in run_batch(folder, source, target).stderr
        assert target.read_bytes() == before
