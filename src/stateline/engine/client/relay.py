"""How several frontend processes share the replicas.

The first frontend owns the replicas and the router. To each of the others it poses as one engine,
and relays their commands and outputs. That costs it little, since it detokenises nothing.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import assert_never

import zmq.asyncio

from stateline.config.engine import EngineConfig
from stateline.engine.client.data_parallel import DataParallelClient
from stateline.engine.client.multiprocess import SocketClient
from stateline.engine.client.sent_adapters import ReceivedAdapters
from stateline.engine.client.sockets import open_receiver, open_sender
from stateline.errors import EngineDeadError
from stateline.protocol import client_messages as messages
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.serialization import pack
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import ModelFacts

_IDS_OF_A_FRONTEND = 2**48  # each numbers its sequences from 0, and the relay keeps them apart
_BEAT_SECONDS = 0.1
_NO_STATS = EngineStats(running=0, waiting=0, arena_usage=0.0)  # the first frontend reports them


class RelayedClient(SocketClient):
    """The end of the relay in a frontend whose parent process is the first."""

    def __init__(self, folder: Path, parent: int) -> None:
        super().__init__(folder)
        self._parent = parent

    def begin_start(self, config: EngineConfig, vocabulary: Vocabulary | None) -> None:
        """Do nothing: the relay says when the replicas are ready."""

    def check_health(self) -> None:
        if os.getppid() != self._parent:
            raise EngineDeadError("The server's first process has ended.")


class Relay:
    """The first frontend's end. `folders` has the other frontends' sockets, by their numbers."""

    def __init__(
        self, folders: Mapping[int, Path], client: DataParallelClient, facts: ModelFacts
    ) -> None:
        self._client = client
        self._commands = {at: open_receiver(folder, "commands") for at, folder in folders.items()}
        self._reports = {at: open_sender(folder, "reports") for at, folder in folders.items()}
        client.divert = self._forward
        for frontend in folders:
            self._send(frontend, messages.EngineReady(facts))

    async def run(self, check_health: Callable[[], None]) -> None:
        """Serve the other frontends. Once `check_health` raises, they fail with its error."""
        async with asyncio.TaskGroup() as tasks:
            for frontend in self._commands:
                tasks.create_task(self._obey(frontend))
            tasks.create_task(self._beat(check_health))

    def drop(self, frontend: int) -> None:
        """Abort the sequences of a frontend that has ended."""
        self._reports.pop(frontend).close()
        every = (id_ for replica in self._client.replicas for id_ in replica.open)
        self._client.abort([id_ for id_ in every if id_ // _IDS_OF_A_FRONTEND == frontend])

    async def _obey(self, frontend: int) -> None:
        commands = zmq.asyncio.Socket.from_socket(self._commands[frontend])
        first_id, adapters = frontend * _IDS_OF_A_FRONTEND, ReceivedAdapters()
        while True:
            command: messages.EngineCommand = messages.unpack_command(await commands.recv())
            if frontend not in self._reports:  # it has ended since
                return
            match command:
                case messages.UpdateAdapters():
                    adapters.update(command)
                case messages.AddRequests(requests):
                    self._add_requests(map(adapters.with_factors, requests), first_id)
                case messages.Abort(sequence_ids):
                    self._client.abort([first_id + id_ for id_ in sequence_ids])
                case messages.ResetPrefixCache():
                    self._client.reset_prefix_cache()
                case messages.StartEngine() | messages.CallEngine():
                    raise AssertionError(f"Only the first frontend sends {type(command).__name__}.")
                case _:
                    assert_never(command)

    def _add_requests(self, requests: Iterable[EngineRequest], first_id: int) -> None:
        own = [replace(it, id=first_id + it.id, call_id=first_id + it.call_id) for it in requests]
        self._client.add_requests(own)
        for request in own:  # an empty output names the replica, in case no other ever comes
            empty = EngineOutput(request.id, [], [], [], 0.0)
            self._forward(self._client.rank_of(request.id), [empty])

    def _forward(self, rank: int, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Send a replica's outputs to their frontends. Return the first frontend's."""
        by_frontend = defaultdict[int, list[EngineOutput]](list)
        for new in outputs:
            frontend, new.sequence_id = divmod(new.sequence_id, _IDS_OF_A_FRONTEND)
            new.replica = rank
            by_frontend[frontend].append(new)
        own = by_frontend.pop(0, [])
        for frontend, theirs in by_frontend.items():
            self._send(frontend, messages.StepOutputs(theirs, _NO_STATS))
        return own

    async def _beat(self, check_health: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            report: messages.EngineReport = messages.Alive()
            try:
                check_health()
            except EngineDeadError as error:
                report = messages.EngineFailed(type(error).__name__, str(error))
            for frontend in self._reports:
                self._send(frontend, report)

    def _send(self, frontend: int, report: messages.EngineReport) -> None:
        if socket := self._reports.get(frontend):
            socket.send(pack(report))
