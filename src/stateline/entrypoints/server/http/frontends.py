"""Several frontend processes on one port, since one has only one core for all its streams."""

import asyncio
import logging
import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from stateline.console import logger
from stateline.engine.client.relay import Relay, RelayedClient
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.server.http.listeners import start_listening
from stateline.entrypoints.server.http.shared_metrics import SharedMetrics
from stateline.errors import InvalidArgumentError, StatelineError
from stateline.protocol.socket_folder import make_socket_folder

_REAP_SECONDS = 0.1


def count_frontends(asked: int | None, replicas: int, switches: list[str]) -> int:
    """Default to one for each replica.

    `switches` names the variables that are set and add routes which change a frontend's own state.
    """
    if not switches:
        return asked or replicas
    if asked and asked > 1:
        raise InvalidArgumentError(
            f"--api-server-count must be 1 with {switches[0]}, whose routes would reach only one "
            "frontend process. Leave it out."
        )
    if not asked and replicas > 1:
        logger.info("With %s, one frontend process serves all replicas.", switches[0])
    return 1


@dataclass
class Frontend:
    """This process's place among the frontends. Number 0 has forked the others."""

    listeners: list[socket.socket]  # its own first
    number: int = 0
    folder: Path | None = None  # for what they share, if there are several
    first_pid: int = field(default_factory=os.getpid)
    others: dict[int, int] = field(default_factory=dict)  # the live ones' pids, by number
    _is_stopping: bool = False

    def relayed_client(self) -> RelayedClient | None:
        """Return the way to the replicas, unless this frontend is to start them."""
        return RelayedClient(self._folder_of(self.number), self.first_pid) if self.number else None

    def shared_metrics(self) -> SharedMetrics | None:
        return SharedMetrics(self.folder, self.number) if self.folder else None

    def listen(self, backlog: int) -> socket.socket:
        """Open the port, and return this frontend's socket.

        The first listens on every socket at once, or it would get all the early connections.
        """
        logging.disable(logging.NOTSET)
        own, *others = self.listeners
        for listener in self.listeners:
            start_listening(listener, backlog)
        for listener in others:  # so that each ends with its process
            listener.close()
        return own

    async def serve_others(self, engine: AsyncEngine) -> None:
        """Relay for the other frontends, for as long as any lives."""
        folders = {number: self._folder_of(number) for number in self.others}
        relay = Relay(folders, engine.client, engine.facts)
        relaying = asyncio.create_task(relay.run(engine.check_health))
        while self.others:
            await asyncio.wait([relaying], timeout=_REAP_SECONDS)
            if relaying.done():
                logger.error("The relay has failed.", exc_info=relaying.exception())
                engine.fail("The other frontend processes can't be served.")
                _end_others(self)
            for number in self._reap():
                relay.drop(number)
                if not (self._is_stopping or engine.failure):
                    logger.error("Frontend %d has died, with its connections.", number)
        relaying.cancel()

    def signal_others(self, signal_number: int) -> None:
        self._is_stopping = True
        for pid in list(self.others.values()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def _reap(self) -> list[int]:
        ended = [number for number, pid in self.others.items() if os.waitpid(pid, os.WNOHANG)[0]]
        for number in ended:
            del self.others[number]
        return ended

    def _folder_of(self, number: int) -> Path:
        assert self.folder
        (folder := self.folder / str(number)).mkdir(exist_ok=True)
        return folder


@contextmanager
def forked_frontends(listeners: list[socket.socket]) -> Iterator[Frontend]:
    """Run the block in a process for each listener. Only this process returns from it.

    Call it before any thread has started.
    """
    first = Frontend(listeners, folder=make_socket_folder() if len(listeners) > 1 else None)
    for number in range(1, len(listeners)):
        if pid := os.fork():
            first.others[number] = pid
            continue
        os.setsid()  # the first frontend passes Ctrl-C on, and twice would cut the drain short
        logging.disable(logging.WARNING)  # the first says all that start-up has to say
        for listener in listeners:
            if listener is not listeners[number]:
                listener.close()
        own = Frontend([listeners[number]], number, first.folder, first.first_pid)
        try:
            yield own
        except (StatelineError, KeyboardInterrupt, SystemExit):
            pass  # the first frontend meets the same, and reports it
        except Exception:
            logger.exception("Frontend %d has failed.", number)
        if own.folder and os.getppid() != own.first_pid:
            shutil.rmtree(own.folder, ignore_errors=True)
        sys.exit()
    try:
        yield first
    finally:
        _end_others(first)
        if first.folder:
            shutil.rmtree(first.folder, ignore_errors=True)


def _end_others(first: Frontend) -> None:
    first.signal_others(signal.SIGKILL)
    while first.others:
        os.waitpid(first.others.popitem()[1], 0)
