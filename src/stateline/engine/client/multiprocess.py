"""An engine in a process of its own, so that the frontend's work never delays a step."""

import asyncio
import itertools
import os
import shutil
import subprocess
import sys
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio

from stateline import errors
from stateline.config import plugins
from stateline.config.engine import EngineConfig
from stateline.console import logger, logs_times
from stateline.engine.client.core_client import EngineClient
from stateline.engine.client.sent_adapters import SentAdapters, without_factors
from stateline.engine.client.sockets import open_receiver, open_sender
from stateline.errors import EngineDeadError, WorkerCallError
from stateline.loading.files import ModelFiles
from stateline.protocol import client_messages as messages
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.serialization import pack
from stateline.protocol.socket_folder import make_socket_folder
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import ModelFacts

ENGINE_MODULE = "stateline.engine.client.core_process"
SILENT_SECONDS = 30  # with no heartbeat for this long, the engine is taken for dead

_LIFE_CHECK_MS = 100
_REPORTS_AT_ONCE = 16  # or an engine that outruns the frontend would keep the event loop
_EXIT_SECONDS = 15  # enough to stop its ranks
# On a CPU, oneDNN and torch each keep the code for 1,024 shapes of GEMM, at half a MiB apiece.
# A step uses only a few, but each number of tokens brings its own.
_SMALL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


class SocketClient(EngineClient):
    """Talks to an engine in another process, over the ZeroMQ sockets in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._commands = open_sender(folder, "commands")
        self._reports = open_receiver(folder, "reports")
        self._stats = EngineStats(running=0, waiting=0, arena_usage=0.0)
        self._call_ids = itertools.count()
        self._calls: dict[int, asyncio.Future[list[Any]]] = {}  # that have yet to return
        self._adapters = SentAdapters()

    def start(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None
    ) -> ModelFacts:
        self.begin_start(config, vocabulary)
        return self.await_ready()

    def begin_start(self, config: EngineConfig, vocabulary: Vocabulary | None) -> None:
        level = logger.getEffectiveLevel()
        self._send(
            messages.StartEngine(config, vocabulary, plugins.registered, level, logs_times())
        )

    def await_ready(self) -> ModelFacts:
        while not self._reports.poll(_LIFE_CHECK_MS):
            self.check_health()
        return self._next_report().facts

    def add_requests(self, requests: list[EngineRequest]) -> None:
        if update := self._adapters.update_for(requests):
            self._send(update)
        self._send(messages.AddRequests(list(map(without_factors, requests))))

    def abort(self, sequence_ids: list[int]) -> None:
        self._send(messages.Abort(sequence_ids))

    def reset_prefix_cache(self) -> None:
        self._send(messages.ResetPrefixCache())

    def call(self, method: str, *args: object) -> asyncio.Future[list[Any]]:
        """The result arrives only while `outputs` is being read."""
        self._send(messages.CallEngine(call_id := next(self._call_ids), method, list(args)))
        return self._calls.setdefault(call_id, asyncio.Future())

    def fail_calls(self, cause: str) -> None:
        while self._calls:
            if not (call := self._calls.popitem()[1]).done():
                call.set_exception(EngineDeadError(cause))

    def stats(self) -> EngineStats:
        """Return those of the last step that has been received."""
        return self._stats

    async def outputs(self) -> AsyncIterator[list[EngineOutput]]:
        """Yield each step's outputs, until the engine dies."""
        socket = zmq.asyncio.Socket.from_socket(self._reports)
        while True:
            await self._wait_for_report(socket)
            for _ in range(_REPORTS_AT_ONCE):
                if not self._reports.poll(0):
                    break
                if isinstance(report := self._next_report(), messages.StepOutputs):
                    self._stats = report.stats
                    yield report.outputs
                elif isinstance(report, messages.CallReturned):
                    self._resolve(report)
            else:
                await asyncio.sleep(0)

    @abstractmethod
    def check_health(self) -> None:
        """Raise `EngineDeadError` if the other process has ended."""

    def kill(self) -> None:
        """End the engine at once, if this client started it. Its ranks follow it."""

    def close(self) -> None:
        """Tell the engine to end, if this client started it, and wait for that."""

    def _resolve(self, report: messages.CallReturned) -> None:
        if (call := self._calls.pop(report.call_id, None)) is None or call.done():
            return
        if report.error:
            call.set_exception(report.error.rebuild())
            return
        try:
            call.set_result([messages.unpack_value(report.packed_value)])
        except Exception as error:  # such as a tensor, in the server
            call.set_exception(WorkerCallError(f"The result can't be read here: {error!r}."))

    def _send(self, command: messages.EngineCommand) -> None:
        self._commands.send(pack(command))

    async def _wait_for_report(self, socket: zmq.asyncio.Socket) -> None:
        # Polls are counted, not timed, so that a pause of this process isn't blamed on the engine.
        for _ in range(int(SILENT_SECONDS * 1000 / _LIFE_CHECK_MS)):
            if await socket.poll(_LIFE_CHECK_MS):
                return
            self.check_health()
        self.kill()
        raise EngineDeadError(
            f"The engine's process has been silent for {SILENT_SECONDS} s: it was stopped, or "
            "a step has hung. See its log, and start it again."
        )

    def _next_report(self) -> Any:
        """Receive a report. An error in the engine is raised here, with its own class."""
        report = messages.unpack_report(self._reports.recv())
        if isinstance(report, messages.EngineFailed):
            raise getattr(errors, report.error_class)(report.message)
        return report


class MultiprocClient(SocketClient):
    """Starts the engine's process, and owns it."""

    def __init__(self) -> None:
        super().__init__(folder := make_socket_folder())
        search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}  # to find plug-ins
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", ENGINE_MODULE, folder],
            stdin=subprocess.PIPE,
            env=_SMALL_CACHES | os.environ | search_path,
            start_new_session=True,  # Ctrl-C is for this process to act on
        )
        self._end = weakref.finalize(
            self, _end, self._process, folder, [self._commands, self._reports]
        )

    def check_health(self) -> None:
        if (status := self._process.poll()) is not None:
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineDeadError(f"The engine's process {how}. See its log, and start it again.")

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._end()


def _end(process: subprocess.Popen[bytes], folder: Path, sockets: list[zmq.Socket]) -> None:
    try:
        process.communicate(timeout=_EXIT_SECONDS)  # closes its input, which tells it to end
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for socket in sockets:
        socket.close()
    shutil.rmtree(folder, ignore_errors=True)
