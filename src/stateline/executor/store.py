"""The key-value store through which ranks on several machines exchange their addresses.

The engine holds it, behind the run's secret. torch's `TCPStore` would let any peer read those
addresses, or put its own in their place.
"""

import time
from datetime import timedelta
from threading import Lock

import torch.distributed as dist
import zmq

from stateline.distributed.join import PATIENCE

_POLL_SECONDS = 0.01


def answer_store(values: dict[bytes, bytes], request: list[bytes]) -> list[bytes]:
    """The engine's end. A key and a value are stored, and a key alone is looked up."""
    key, *value = request
    if value:
        values[key] = value[0]
    return [key, values[key]] if key in values else [key]


class RemoteStore(dist.Store):
    """A rank's end, with the methods that gloo and NCCL call, from any thread.

    torch doesn't keep a store that is written in Python alive, so its owner must.
    """

    def __init__(self, socket: zmq.Socket) -> None:
        super().__init__()
        self._socket, self._lock = socket, Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._ask(key)[0]

    def check(self, keys: list[str]) -> bool:
        return all(self._ask(key) for key in keys)

    def wait(self, keys: list[str], timeout: timedelta = PATIENCE) -> None:
        deadline = time.monotonic() + timeout.total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError(f"No rank has stored {keys} in {timeout}.")
            time.sleep(_POLL_SECONDS)

    def clone(self) -> "RemoteStore":
        return self

    def _ask(self, key: str, *value: bytes) -> list[bytes]:
        """Return the key's value in a list, which is empty if it has none."""
        with self._lock:
            self._socket.send_multipart([key.encode(), *value])
            return self._socket.recv_multipart()[1:]
