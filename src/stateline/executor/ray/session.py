"""This process's connection to Ray, which its engines share."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray
from ray._private import node, ray_constants

from stateline.errors import InvalidArgumentError

_REACH_SECONDS = 10
_SMALLEST_OBJECT_STORE = 80 * 2**20  # nothing is put there
_lock = threading.RLock()
_users = 0  # of a connection that was made here, and not by the user's program


@contextmanager
def connected(ranks: int) -> Iterator[None]:
    """Join RAY_ADDRESS or start a local Ray, and leave it when the last engine does."""
    global _users
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            _connect(ranks)
        _users += ours
    try:
        yield
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown()


@contextmanager
def confined() -> Iterator[None]:
    """A Ray that starts in this block talks to loopback only.

    It would find its own address by opening a socket towards a public DNS server. And its API
    server, which no argument turns off, asks clouds' metadata services where it runs, even with
    usage reporting off.
    """
    switches = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        patch.dict(os.environ, switches),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def _connect(ranks: int) -> None:
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray would take SIGTERM over
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if address == "local":
            stack.enter_context(confined())
            ray.init(
                address,
                num_cpus=ranks,
                include_dashboard=False,
                object_store_memory=_SMALLEST_OBJECT_STORE,
                logging_level=logging.WARNING,
            )
        else:
            stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
            _join(address)


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray would try for many minutes
            host, _, port = address.rpartition(":")
            if "://" in host or not host:
                raise ValueError("it isn't of the form HOST:PORT")
            socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise InvalidArgumentError(
            f"Can't join the Ray cluster at RAY_ADDRESS={address}: {str(error).rstrip('.')}. "
            "Run this on one of its nodes, with the head's address or 'auto'."
        ) from None
