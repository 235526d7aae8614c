"""The executor's end of its ZeroMQ connections to the ranks."""

import shutil
from collections.abc import Callable
from functools import partial
from threading import Event, Thread

import zmq

from stateline.executor import rank_messages as messages
from stateline.executor.secret import SECRET_VARIABLE, ZAP_ADDRESS, authenticate, require_secret
from stateline.executor.store import answer_store
from stateline.protocol.serialization import pack
from stateline.protocol.socket_folder import make_socket_folder

_CLOSE_CHECK_MS = 100
_Responder = Callable[[list[bytes]], list[bytes]]


class RankSockets:
    """Sends calls to every rank, receives their reports, and gives them a store to meet in.

    On one machine it opens no port, only files in a folder that no other user can enter. With a
    `host`, it listens there, and admits only peers that hold the run's secret.
    """

    def __init__(self, host: str | None) -> None:
        self._closed = Event()
        # ZeroMQ has one authenticator for each context, so a secret needs a context of its own.
        context: zmq.Context = zmq.Context.instance() if host is None else zmq.Context()
        # One send reaches every rank, so Ctrl-C can't leave some of them a call behind.
        self._calls, self._reports = context.socket(zmq.XPUB), context.socket(zmq.PULL)
        self._calls.hwm = self._reports.hwm = 0  # no send blocks, or drops its message
        self._calls.linger = 0
        self._calls.xpub_verbose = True  # tells of each rank that connects
        self.folder: str | None = None
        self.rank_environment: dict[str, str] = {}
        self.store_url = self._bind_files() if host is None else self._bind_ports(context, host)

    @property
    def rank_arguments(self) -> list[str]:
        ends = [end.getsockopt_string(zmq.LAST_ENDPOINT) for end in (self._calls, self._reports)]
        return [*ends, self.folder] if self.folder else ends

    def accept(self, seconds: float) -> bool:
        """Whether one more rank has connected. It hears only the calls that are sent later."""
        return bool(self._calls.poll(int(seconds * 1000))) and self._calls.recv() == b"\x01"

    def send(self, call: messages.Call) -> None:
        self._calls.send(pack(call))

    def receive(self, seconds: float) -> messages.Report | None:
        if not self._reports.poll(int(seconds * 1000)):
            return None
        return messages.unpack_report(self._reports.recv())

    def close(self) -> None:
        self._closed.set()
        self._calls.close()
        self._reports.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _bind_files(self) -> str:
        """Return the store's URL."""
        self.folder = str(make_socket_folder())
        self._calls.bind(f"ipc://{self.folder}/calls")
        self._reports.bind(f"ipc://{self.folder}/reports")
        return f"file://{self.folder}/store"

    def _bind_ports(self, context: zmq.Context, host: str) -> str:
        """Return the store's URL."""
        _, private_key = zmq.curve_keypair()
        secret = self.rank_environment[SECRET_VARIABLE] = private_key.decode()
        authenticator, store = context.socket(zmq.REP), context.socket(zmq.REP)
        authenticator.bind(ZAP_ADDRESS)
        for end in self._calls, self._reports, store:
            require_secret(end, secret)
            end.bind(f"tcp://{host}:*")
        url = store.getsockopt_string(zmq.LAST_ENDPOINT)
        responders = {
            authenticator: partial(authenticate, secret),
            store: partial(answer_store, {}),
        }
        # In a thread, since NCCL may turn to the store while the engine isn't listening.
        Thread(target=_respond, args=[responders, self._closed], daemon=True).start()
        return url


def _respond(responders: dict[zmq.Socket, _Responder], closed: Event) -> None:
    poller = zmq.Poller()
    for socket in responders:
        poller.register(socket, zmq.POLLIN)
    while not closed.is_set():
        for socket, _ in poller.poll(_CLOSE_CHECK_MS):
            socket.send_multipart(responders[socket](socket.recv_multipart()))
    for socket in responders:
        socket.close(linger=0)
