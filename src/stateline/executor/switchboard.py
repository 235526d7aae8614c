"""The engine's end of its connections to the ranks."""

import shutil
import tempfile

import zmq

from stateline.executor import wire
from stateline.packing import pack


class Switchboard:
    """On one machine it opens no port, only files in a folder that no other user can enter."""

    def __init__(self, host: str | None) -> None:
        context: zmq.Context = zmq.Context.instance()
        # One send reaches every rank, so Ctrl-C can't leave some of them a call behind.
        self._calls, self._reports = context.socket(zmq.XPUB), context.socket(zmq.PULL)
        self._calls.hwm = self._reports.hwm = 0  # no send blocks, or drops its message
        self._calls.linger = 0
        self._calls.xpub_verbose = True  # tells of each rank that connects
        self.folder = tempfile.mkdtemp(prefix="stateline-") if host is None else None
        for name, end in ("calls", self._calls), ("reports", self._reports):
            end.bind(f"ipc://{self.folder}/{name}" if host is None else f"tcp://{host}:*")

    @property
    def rank_arguments(self) -> list[str]:
        ends = [end.getsockopt_string(zmq.LAST_ENDPOINT) for end in (self._calls, self._reports)]
        return [*ends, self.folder] if self.folder else ends

    def accept(self, seconds: float) -> bool:
        """Whether one more rank has connected. It hears only the calls that are sent later."""
        return bool(self._calls.poll(int(seconds * 1000))) and self._calls.recv() == b"\x01"

    def send(self, call: wire.Call) -> None:
        self._calls.send(pack(call))

    def receive(self, seconds: float) -> wire.Report | None:
        if not self._reports.poll(int(seconds * 1000)):
            return None
        return wire.unpack_report(self._reports.recv())

    def close(self) -> None:
        self._calls.close()
        self._reports.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
