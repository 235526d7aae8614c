"""An engine with no model, for timing the frontend. `replicas.py` starts it.

Each step takes a fixed time, and gives every open sequence a random word.
"""

import json
import random
import sys
import time
from dataclasses import MISSING, fields
from pathlib import Path
from types import SimpleNamespace

from stateline.engine.client import core_process
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.worker_messages import ModelFacts


class StubCore:
    """Stands for `EngineCore`, behind the real process, sockets and messages."""

    def __init__(self, config, files, vocabulary) -> None:
        stub = json.loads((files.folder / "stub.json").read_text())
        self._words, self._step_seconds = range(*stub["words"]), stub["step_seconds"]
        unused = {field.name: 0 for field in fields(ModelFacts) if field.default is MISSING}
        names = dict.fromkeys(["architecture", "device_name", "dtype", "state_dtype"], "stub")
        known = {"device": "cpu", "vocab_size": self._words.stop, "max_model_len": 32768}
        self.facts = ModelFacts(**unused | names | known)
        self.executor = SimpleNamespace(shutdown=lambda: None, check_health=lambda: None)
        self.grammars = SimpleNamespace(backend=None)
        self._left: dict[int, int] = {}  # tokens, by sequence
        self._step_ends = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._left)

    def add_requests(self, requests: list[EngineRequest]) -> None:
        for request in requests:
            self._left |= dict.fromkeys(request.sequence_ids, request.params.max_tokens)

    def abort(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            self._left.pop(sequence_id, None)

    def step(self) -> list[EngineOutput]:
        self._step_ends = max(self._step_ends + self._step_seconds, time.monotonic())
        words, now = random.choices(self._words, k=len(self._left)), time.time()
        outputs = [
            EngineOutput(sequence_id, [word], [], [], now, None if left > 1 else "length")
            for (sequence_id, left), word in zip(self._left.items(), words, strict=True)
        ]
        self._left = {sequence_id: left - 1 for sequence_id, left in self._left.items() if left > 1}
        time.sleep(max(self._step_ends - time.monotonic(), 0))
        return outputs

    def stats(self) -> EngineStats:
        return EngineStats(running=len(self._left), waiting=0, arena_usage=0.0)


if __name__ == "__main__":
    core_process.EngineCore = StubCore
    core_process.main(Path(sys.argv[1]))
