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
from functools import partial
from types import FrameType

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stateline.config.arguments import Settings
from stateline.console import logger
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.generation.service import GenerationService
from stateline.entrypoints.server.http.connection import LimitedHttpProtocol
from stateline.entrypoints.server.http.middleware import (
    AuthenticationMiddleware,
    RootPathMiddleware,
)
from stateline.entrypoints.server.http.open_files import allow_many_connections
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics
from stateline.entrypoints.server.http.request_log import RequestLogMiddleware
from stateline.entrypoints.server.http.rollout_routes import DEV_MODE, in_dev_mode
from stateline.entrypoints.server.http.routes import build_app
from stateline.entrypoints.server.http.tls import tls_context
from stateline.entrypoints.server.server_args import HttpArgs, ServerArgs
from stateline.errors import EngineDeadError, InvalidArgumentError

_THREADS = 64  # more than there are cores, or a few long prompts would leave none for short ones
_WATCH_SECONDS = 0.1
_STATUS_SECONDS = 10
_GRACE_SECONDS = 2  # for clients to read the error that ends their request


class _Server(uvicorn.Server):
    """uvicorn's server, which also stops if the engine dies, or if draining takes too long."""

    def __init__(self, config: uvicorn.Config, engine: AsyncEngine, drain_seconds: float) -> None:
        super().__init__(config)
        self._engine, self._drain_seconds = engine, drain_seconds
        self._hurries = self.cut_drain_short = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Let a second Ctrl-C end the drain with 503s, where uvicorn's forced exit gives 500s."""
        super().handle_exit(sig, frame)
        if self.force_exit:
            self._hurries, self.force_exit = True, False

    async def serve_on(self, listener: socket.socket, metrics: PrometheusMetrics | None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        host, port = listener.getsockname()[:2]
        # Two servers that load at once can both have bound the port.
        with _explaining_port_errors(listener, host, port):
            listener.listen(self.config.backlog)
        scheme = "https" if self.config.ssl else "http"
        logger.info("Serving on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
        self._engine.listen()  # an idle engine may lose a rank too
        tasks = [asyncio.create_task(self._supervise())]  # `uvloop.run` cancels them at the end
        if metrics:
            tasks.append(asyncio.create_task(_log_status(metrics)))
        await self.serve([listener])

    async def _supervise(self) -> None:
        engine, deadline = self._engine, None
        try:
            while not self._hurries and (deadline is None or time.monotonic() < deadline):
                await asyncio.sleep(_WATCH_SECONDS)
                engine.check_health()
                if self.should_exit and deadline is None:
                    count = engine.open_sequences
                    logger.info("Finishing %d open sequence(s) before stopping.", count)
                    deadline = time.monotonic() + self._drain_seconds
            self.cut_drain_short = True
            engine.fail("The server was stopped before the request finished.")
        except EngineDeadError as error:
            engine.fail(str(error))
        self.should_exit = True
        await asyncio.sleep(_GRACE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(settings: Settings, args: ServerArgs, http: HttpArgs) -> None:
    """Serve until a signal stops the server, or raise `EngineDeadError` if its engine dies."""
    # For start-up. uvicorn takes the signal over while it serves, and passes it on once drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logger.setLevel(http.log_level)
    allow_many_connections()
    tls = tls_context(http)
    if (dev_mode := in_dev_mode()) and not http.api_key:
        logger.warning(f"{DEV_MODE} lets any client replace the weights. Set --api-key.")
    with _bind(http.host, http.port) as listener, closing(AsyncEngine(settings)) as engine:
        service = GenerationService(engine, args, settings.engine.model)
        metrics = PrometheusMetrics(engine, service.model_name)
        engine.outputs.listeners.append(metrics)
        routes = build_app(service, metrics, not http.disable_fastapi_docs, dev_mode)
        config = uvicorn.Config(
            _with_middleware(routes, metrics, args, http),
            http=partial(LimitedHttpProtocol, metrics),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,  # its lines go to our handler
            log_level="warning",
            access_log=False,
            timeout_keep_alive=limits.IDLE_SECONDS,
        )
        config.load()
        config.ssl = tls
        gc.freeze()  # a full collection would otherwise walk every module, and stall the streams
        server = _Server(config, engine, http.shutdown_timeout)
        try:
            uvloop.run(server.serve_on(listener, None if settings.disable_log_stats else metrics))
        finally:
            if not server.cut_drain_short:
                engine.check_health()  # the engine's death outranks a SIGTERM that came first


def _with_middleware(
    routes: FastAPI, metrics: PrometheusMetrics, args: ServerArgs, http: HttpArgs
) -> ASGIApp:
    app: ASGIApp = AuthenticationMiddleware(routes, http.api_key)
    if http.allowed_origins:  # outside authentication, since a browser's preflight has no key
        app = CORSMiddleware(
            app,
            allow_origins=http.allowed_origins,
            allow_methods=http.allowed_methods,
            allow_headers=http.allowed_headers,
            allow_credentials=http.allow_credentials,
        )
    app = RequestLogMiddleware(app, metrics, logs_requests=args.enable_log_requests)
    if http.root_path:
        routes.openapi()["servers"] = [{"url": http.root_path}]
        app = RootPathMiddleware(app, http.root_path)
    return app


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


async def _log_status(metrics: PrometheusMetrics) -> None:
    while True:
        await asyncio.sleep(_STATUS_SECONDS)
        if line := metrics.status_line():
            logger.info("%s", line)
