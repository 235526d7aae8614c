"""The server's port. It is bound before the model loads, so that one in use is reported at once."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stateline.errors import InvalidArgumentError


@contextmanager
def bound_sockets(host: str, port: int, count: int) -> Iterator[list[socket.socket]]:
    """Yield a socket for each frontend process. The system deals connections out among them."""
    with ExitStack() as stack:
        alone = stack.enter_context(_bind(host, port, is_shared=False))
        if count == 1:
            yield [alone]
            return
        port = alone.getsockname()[1]
        alone.close()  # it has shown that no other server listens there, even on shared sockets
        yield [stack.enter_context(_bind(host, port, is_shared=True)) for _ in range(count)]


def start_listening(listener: socket.socket, backlog: int) -> None:
    # Two servers that load at once can both have bound the port.
    with _explaining_port_errors(listener, *listener.getsockname()[:2]):
        listener.listen(backlog)


def _bind(host: str, port: int, *, is_shared: bool) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
    with _explaining_port_errors(listener, host, port):
        listener.bind((host, port))
    return listener


@contextmanager
def _explaining_port_errors(listener: socket.socket, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        listener.close()
        raise InvalidArgumentError(
            f"Can't listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None
