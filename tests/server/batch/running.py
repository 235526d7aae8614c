"""Writes the input of `stateline run-batch`, runs it, and reads its results."""

import json
from pathlib import Path

from tests.server.forking import ForkedCommand
from tests.server.running import ON_CPU, run_in_process

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
# The first release wrote these results, for these requests.
VERSION_1 = Path(__file__).with_name("version_1")
VERSION_1_ROWS = (VERSION_1 / "results.jsonl").read_bytes().splitlines(keepends=True)
VERSION_1_ANSWERS = [row for row in VERSION_1_ROWS if json.loads(row)["error"] is None]


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": {"max_tokens": 3} | body}
    return json.dumps(request).encode()


def prompts(names):
    return [line(str(name), prompt=f"Say {name}") for name in names]


def command(folder, source, target):
    """Start a run in a process of its own, with its log beside `target`."""
    words = ["run-batch", "-i", source, "-o", target, "--model", folder, *ON_CPU]
    return ForkedCommand(words, target.with_name("log"))


def rows_of(target):
    return sorted(map(json.loads, target.read_bytes().splitlines()), key=lambda row: row["line"])


class Batch:
    """An input and an output, and the command that goes from one to the other."""

    def __init__(self, model, scratch, capsys, monkeypatch):
        self.model, self._capsys, self._monkeypatch = model, capsys, monkeypatch
        self.source, self.target = scratch / "in.jsonl", scratch / "out.jsonl"

    def write(self, *lines):
        self.source.write_bytes(b"".join(each + b"\n" for each in lines))

    def attempt(self, *flags):
        words = ["run-batch", self.model, "-i", self.source, "-o", self.target, *flags]
        return run_in_process(*words), self._capsys.readouterr().err

    def run(self, *flags):
        status, log = self.attempt(*flags)
        assert status == 0, log
        return rows_of(self.target)

    def fail(self, *flags):
        status, log = self.attempt(*flags)
        assert status == 1, log
        return log

    def refuse(self, *flags):
        before = self.target.read_bytes()
        log = self.fail(*flags)
        assert self.target.read_bytes() == before
        return log

    def meanwhile(self, action, prompt):
        """Call `action` once, when the run reaches this prompt."""
        from stateline.entrypoints.server.generation.service import GenerationService

        prepare, pending = GenerationService.prepare, [action]

        async def hooked(service, request, key_index):
            if request.prompt == [prompt] and pending:
                pending.pop()()
            return await prepare(service, request, key_index)

        self._monkeypatch.setattr(GenerationService, "prepare", hooked)
