"""Starts the server and its engine, watches them, and stops them."""

import asyncio
import gc
import signal
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import FrameType

import uvicorn
import uvloop

from stateline.config.arguments import Settings
from stateline.console import logger
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.generation.service import GenerationService
from stateline.entrypoints.server.http.connection import LimitedHttpProtocol
from stateline.entrypoints.server.http.middleware import AuthenticationMiddleware
from stateline.entrypoints.server.http.open_files import allow_many_connections
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics
from stateline.entrypoints.server.http.routes import build_app
from stateline.entrypoints.server.server_args import ServerArgs
from stateline.errors import EngineDeadError, InvalidArgumentError

_THREADS = 64  # more than there are cores, or a few long prompts would leave none for short ones
_WATCH_SECONDS = 0.1
_STATUS_SECONDS = 10
_GRACE_SECONDS = 2  # for clients to read the error that ends their request


class _Server(uvicorn.Server):
    """Lets a second Ctrl-C end the drain with 503s, where uvicorn's forced exit gives 500s."""

    hurries = False
    cut_drain_short = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit:
            self.hurries, self.force_exit = True, False


def serve(
    settings: Settings,
    args: ServerArgs,
    *,
    host: str,
    port: int,
    api_keys: list[str],
    drain_seconds: float,
    logs_status: bool,
) -> None:
    """Serve until a signal stops the server, or raise `EngineDeadError` if its engine dies."""
    # For start-up. uvicorn takes the signal over while it serves, and passes it on once drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    allow_many_connections()
    with _bind(host, port) as listener, closing(AsyncEngine(settings)) as engine:
        service = GenerationService(engine, args, settings.engine.model)
        engine.outputs.listener = metrics = PrometheusMetrics(engine, service.model_name)
        config = uvicorn.Config(
            AuthenticationMiddleware(build_app(service, metrics), api_keys),
            http=LimitedHttpProtocol,
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_keep_alive=limits.IDLE_SECONDS,
        )
        gc.freeze()  # a full collection would otherwise walk every module, and stall the streams
        server = _Server(config)
        logged = metrics if logs_status else None
        try:
            uvloop.run(_run(server, listener, engine, logged, drain_seconds))
        finally:
            if not server.cut_drain_short:
                engine.check_health()  # the engine's death outranks a SIGTERM that came first


def _bind(host: str, port: int) -> socket.socket:
    """Bind the port before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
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


async def _run(
    server: _Server,
    listener: socket.socket,
    engine: AsyncEngine,
    metrics: PrometheusMetrics | None,
    drain_seconds: float,
) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    host, port = listener.getsockname()[:2]
    # Two servers that load at once can both have bound the port.
    with _explaining_port_errors(listener, host, port):
        listener.listen(server.config.backlog)
    logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    engine.listen()  # an idle engine may lose a rank too
    tasks = [asyncio.create_task(_supervise(server, engine, drain_seconds))]
    if metrics:
        tasks.append(asyncio.create_task(_log_status(metrics)))
    try:
        await server.serve([listener])
    finally:
        for task in tasks:
            task.cancel()


async def _supervise(server: _Server, engine: AsyncEngine, drain_seconds: float) -> None:
    """End the server if the engine dies, or if draining takes too long."""
    deadline = None
    try:
        while not server.hurries and (deadline is None or time.monotonic() < deadline):
            await asyncio.sleep(_WATCH_SECONDS)
            engine.check_health()
            if server.should_exit and deadline is None:
                logger.info("Finishing %d open sequence(s) before stopping.", engine.open_sequences)
                deadline = time.monotonic() + drain_seconds
        server.cut_drain_short = True
        engine.fail("The server was stopped before the request finished.")
    except EngineDeadError as error:
        engine.fail(str(error))
    server.should_exit = True
    await asyncio.sleep(_GRACE_SECONDS)
    for connection in list(server.server_state.connections):
        connection.transport.abort()


async def _log_status(metrics: PrometheusMetrics) -> None:
    while True:
        await asyncio.sleep(_STATUS_SECONDS)
        if line := metrics.status_line():
            logger.info("%s", line)
