"""Starts the ranks' processes, and ends them all as soon as one of them ends."""

import os
import sys
from concurrent.futures import FIRST_COMPLETED, Future, wait
from threading import Event, Lock, Thread

from stateline.executor.rank_launcher import Launcher
from stateline.executor.rank_process import network_settings

# Defaults. NCCL would listen on an outer interface, and for its diagnostics on a fixed port.
_ON_ONE_MACHINE = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_SOCKET_FAMILY": "AF_INET"}
_EVERYWHERE = {"NCCL_RAS_ENABLE": "0"}


class Supervisor:
    """Watches the ranks from a thread of its own, so that it acts even while the engine is idle."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._ending = Lock()
        self._died = Event()
        self._death: str | None = None

    def start(self, arguments: list[str], environment: dict[str, str]) -> None:
        launcher, chosen = self._launcher, network_settings()
        on_loopback = launcher.engine_host is None and "NCCL_SOCKET_IFNAME" not in chosen
        environment = _EVERYWHERE | (_ON_ONE_MACHINE if on_loopback else {}) | chosen | environment
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # for plug-ins
        endings = [
            launcher.start(rank, [str(rank), *arguments], environment)
            for rank in range(len(launcher.resources))
        ]
        Thread(target=self._watch, args=[endings], daemon=True).start()

    def death(self, patience: float = 0) -> str | None:
        """Which rank ended first and how, if one has within `patience` seconds."""
        self._died.wait(patience)
        return self._death

    def end(self) -> None:
        with self._ending:
            self._launcher.release()

    def _watch(self, endings: list[Future[str]]) -> None:
        first = wait(endings, return_when=FIRST_COMPLETED).done.pop()
        how = "was lost with its Ray actor or node" if first.exception() else first.result()
        self._death = f"Rank {endings.index(first)} {how}"
        self._died.set()
        self.end()
