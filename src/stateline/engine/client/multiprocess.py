"""Starts the engine's process, talks to it, and ends it."""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio

from stateline import errors
from stateline.config import plugins
from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.engine.client import commands as wire
from stateline.errors import EngineDeadError, InvalidArgumentError
from stateline.grammar.vocabulary import Vocabulary
from stateline.protocol.serialization import pack
from stateline.protocol.worker_messages import ModelFacts

SILENT_SECONDS = 30  # with no heartbeat for this long, the engine is taken for dead

_LIFE_CHECK_MS = 100
_EXIT_SECONDS = 15  # enough to stop its ranks
# On a CPU, oneDNN and torch each keep the code for 1,024 shapes of product, at half a MiB apiece.
# A step uses only a few, but each number of tokens brings its own.
_SMALL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


class EngineProcess:
    def __init__(self) -> None:
        folder = Path(tempfile.mkdtemp(prefix="stateline-"))  # which only this user can enter
        if 0 < zmq.IPC_PATH_MAX_LEN < len(bytes(folder / "commands")):
            folder.rmdir()
            raise InvalidArgumentError(
                f"{folder.parent} is too long a path for a socket. Set TMPDIR to a shorter one."
            )
        self._commands, self._reports = wire.open_sockets(
            folder, sends="commands", receives="reports"
        )
        search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}  # to find plug-ins
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stateline.engine.client.core_process", folder],
            stdin=subprocess.PIPE,
            env=_SMALL_CACHES | os.environ | search_path,
            start_new_session=True,  # Ctrl-C is for this process to act on
        )
        self.close = weakref.finalize(
            self, _end, self._process, folder, [self._commands, self._reports]
        )

    def start(self, config: EngineConfig, vocabulary: Vocabulary | None) -> ModelFacts:
        """Wait for the model to load. Raise here what the engine raises there."""
        self.send(wire.Start(config, vocabulary, plugins.registered, logger.getEffectiveLevel()))
        while not self._reports.poll(_LIFE_CHECK_MS):
            self.check_alive()
        return self._next_report().facts

    def send(self, command: wire.Start | list[wire.Add] | wire.Abort | wire.ResetCache) -> None:
        self._commands.send(pack(command))

    def listen(self) -> zmq.asyncio.Socket:
        """Return the socket for `receive`, tied to the running event loop."""
        return zmq.asyncio.Socket.from_socket(self._reports)

    async def receive(self, socket: zmq.asyncio.Socket) -> list[wire.Stepped]:
        """Wait for a report, and return those of the steps that have ended."""
        # Waits are counted, not timed, so that a pause of this process isn't blamed on the engine.
        for _ in range(int(SILENT_SECONDS * 1000 / _LIFE_CHECK_MS)):
            if await socket.poll(_LIFE_CHECK_MS):
                break
            self.check_alive()
        else:
            self._process.kill()
            raise EngineDeadError(
                f"The engine's process has been silent for {SILENT_SECONDS} s: it was stopped, or "
                "a step has hung. See its log, and start it again."
            )
        reports = []
        while self._reports.poll(0):
            reports.append(self._next_report())
        return [report for report in reports if isinstance(report, wire.Stepped)]

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineDeadError(f"The engine's process {how}. See its log, and start it again.")

    def _next_report(self) -> Any:
        report = wire.decode_report(self._reports.recv())
        if isinstance(report, wire.Failed):
            raise getattr(errors, report.error_class)(report.message)
        return report


def _end(process: subprocess.Popen[bytes], folder: Path, sockets: list[zmq.Socket]) -> None:
    try:
        process.communicate(timeout=_EXIT_SECONDS)  # closes its input, which tells it to end
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for socket in sockets:
        socket.close()
    shutil.rmtree(folder, ignore_errors=True)
