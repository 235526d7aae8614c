"""`run-batch`'s input: bad lines, encodings and limits."""

import json
import os
import threading

import pytest

from stateline.errors import GenerationError
from tests.server.batch.running import CHAT, HI, command, line, prompts, rows_of


def test_bad_lines_become_rows_and_a_rerun_resumes(batch):
    chat = line("b", CHAT, messages=HI)
    lines = [line("a", prompt="Hi"), b"", chat, b'{"\xff', line("a", prompt="Again"), line("c")]
    batch.source.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))  # as Windows saves it
    assert "5/5" in batch.attempt()[1]
    first = rows_of(batch.target)
    kinds = [row["response"]["body"]["object"] for row in first[:2]]
    assert kinds == ["text_completion", "chat.completion"]
    assert [row["error"]["message"][:7] for row in first[2:]] == ["Line 4:", "Line 5:", "Line 6:"]

    batch.write(*lines[:3], line("c", prompt="Mended"))
    batch.target.write_bytes(batch.target.read_bytes() + b'{"id":"batch_req_1","cust')  # killed
    *kept, added = batch.run()
    assert kept == first[:2] and (added["custom_id"], added["error"]) == ("c", None)


def test_joined_files_may_come_through_a_pipe_and_go_through_a_link(folder, tmp_path):
    link, target = tmp_path / "link", tmp_path / "out.jsonl"
    link.symlink_to(target)
    text = "".join(f"\ufeff{line(name, prompt='Hi').decode()}\n" for name in "ab")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[text, "utf-8"], daemon=True).start()
    assert command(folder, pipe, link).wait(120) == 0
    outcomes = [(row["custom_id"], row["error"]) for row in rows_of(target)]
    assert outcomes == [("a", None), ("b", None)] and link.is_symlink()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_utf_16_is_refused_with_the_remedy(batch, encoding):
    batch.source.write_text(line("a", prompt="Hi").decode() + "\r\n", encoding)
    log = batch.fail()
    assert "UTF-16" in log and "save it as UTF-8" in log and not batch.target.exists()


@pytest.mark.parametrize(("in_array", "indent"), [(True, None), (True, 2), (False, 2)])
def test_json_that_isnt_in_lines_is_refused_with_the_remedy(batch, in_array, indent):
    requests = list(map(json.loads, prompts("ab")))
    values = [requests] if in_array else requests
    batch.write(*(json.dumps(value, indent=indent).encode() for value in values))
    log = batch.fail()
    assert "No line of" in log and "jq -c" in log and not batch.target.exists()


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\n \n"])
def test_only_line_ends_part_requests(batch, line_end):
    names = ["a\u2028b", "c\x85d", "é"]
    requests = (json.dumps(json.loads(each), ensure_ascii=False) for each in prompts(names))
    batch.source.write_bytes(line_end.join(requests).encode())
    assert [(row["custom_id"], row["error"]) for row in batch.run()] == [(n, None) for n in names]


@pytest.mark.parametrize("excess", [1, 2, 3, 500])
def test_a_line_past_the_limit_fails_alone(batch, monkeypatch, excess):
    monkeypatch.setattr("stateline.entrypoints.server.request_limits.BODY_BYTES", 200)
    batch.write(line("a", prompt="Hi").ljust(200 + excess), line("b", prompt="Hi").ljust(200))
    long, fitting = batch.run()
    assert "longer than 200 characters" in long["error"]["message"]
    assert (fitting["custom_id"], fitting["line"], fitting["error"]) == ("b", 2, None)


@pytest.mark.parametrize("error", [GenerationError("Its logits are NaN."), KeyError("NaN")])
def test_a_request_that_fails_while_it_runs_fails_alone(batch, monkeypatch, error):
    from stateline.entrypoints.server.generation.events import Generation

    take_all, pending = Generation.take_all, [error]

    async def failing(generation, stream):
        if generation.requests[0].output.prompt == "Say b" and pending:
            raise pending.pop()
        return await take_all(generation, stream)

    monkeypatch.setattr(Generation, "take_all", failing)
    batch.write(*prompts("abc"))
    a, b, c = batch.run()
    assert a["response"] and c["response"] and "NaN" in b["error"]["message"]
    assert [row["error"] for row in batch.run()] == [None] * 3


@pytest.mark.parametrize("change", ["cut", "rewritten", "extended"])
def test_an_input_that_changes_fails_the_run(batch, change):
    padded = [each.ljust(20_000) for each in prompts("abcdefghijkl")]  # more than is read ahead
    changed = {
        "cut": padded[:8],
        "rewritten": [*padded[:8], *(each.replace(b"Say", b"Ask") for each in padded[8:])],
        "extended": [*padded, *prompts("m")],
    }[change]
    batch.write(*padded)
    batch.meanwhile(lambda: batch.write(*changed), "Say a")
    assert "changed during the run" in batch.fail()
    first = rows_of(batch.target)
    assert [row["error"] for row in first] == [None] * (12 if change == "extended" else 8)
    rows = batch.run()
    assert rows[: len(first)] == first and len(rows) == len(changed)
