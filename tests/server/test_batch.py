import json
import subprocess

from tests.server.running import ENVIRONMENT, ON_CPU, STATELINE


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": body | {"max_tokens": 3}}
    return json.dumps(request).encode()


def run_batch(folder, source, target):
    command = [*STATELINE, "run-batch", "-i", source, "-o", target, "--model", folder, *ON_CPU]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)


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


def test_another_file_is_never_overwritten(folder, tmp_path):
    source, notes = tmp_path / "in.jsonl", tmp_path / "notes.txt"
    source.write_bytes(line("a", prompt="Hi"))
    notes.write_text("Precious")
    for target in (source, notes):
        before = target.read_bytes()
        assert "Name another file" in run_batch(folder, source, target).stderr
        assert target.read_bytes() == before
