"""Starts the server and its engine, watches them, and stops them."""

import asyncio
import gc
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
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
from stateline.entrypoints.server.http.frontends import Frontend, count_frontends, forked_frontends
from stateline.entrypoints.server.http.listeners import bound_sockets
from stateline.entrypoints.server.http.lora_routes import RUNTIME_LORA, allows_runtime_lora
from stateline.entrypoints.server.http.middleware import (
    AuthenticationMiddleware,
    RootPathMiddleware,
)
from stateline.entrypoints.server.http.open_files import allow_many_connections
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics
from stateline.entrypoints.server.http.request_log import RequestLogMiddleware
from stateline.entrypoints.server.http.rollout_routes import DEV_MODE, in_dev_mode
from stateline.entrypoints.server.http.routes import build_app
from stateline.entrypoints.server.http.shared_metrics import PUBLISH_SECONDS
from stateline.entrypoints.server.http.tls import tls_context
from stateline.entrypoints.server.server_args import HttpArgs, ServerArgs
from stateline.errors import EngineDeadError

_THREADS = 64  # more than there are cores, or a few long prompts would leave none for short ones
_WATCH_SECONDS = 0.1
_STATUS_SECONDS = 10
_GRACE_SECONDS = 2  # for clients to read the error that ends their request


class _Server(uvicorn.Server):
    """uvicorn's server, which also stops if the engine dies, or if draining takes too long."""

    def __init__(
        self, config: uvicorn.Config, engine: AsyncEngine, frontend: Frontend, drain_seconds: float
    ) -> None:
        super().__init__(config)
        self._engine, self._frontend, self._drain_seconds = engine, frontend, drain_seconds
        self._hurries = self.cut_drain_short = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Let a second Ctrl-C end the drain with 503s, where uvicorn's forced exit gives 500s."""
        super().handle_exit(sig, frame)
        self._frontend.signal_others(sig)
        if self.force_exit:
            self._hurries, self.force_exit = True, False

    async def run_with(self, metrics: PrometheusMetrics, *, logs_status: bool) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        frontend, work = self._frontend, [self._supervise]
        listener = frontend.listen(self.config.backlog)
        if frontend.folder:
            work.append(partial(_share_metrics, metrics))
        if frontend.others:
            work.append(partial(frontend.serve_others, self._engine))
        if frontend.number == 0:
            host, port = listener.getsockname()[:2]
            scheme = "https" if self.config.ssl else "http"
            logger.info("Serving on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
            if logs_status:
                work.append(partial(_log_status, metrics))
        self._engine.listen()  # an idle engine may lose a rank too
        self._tasks = [asyncio.create_task(each()) for each in work]  # `uvloop.run` cancels them
        await self.serve([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        while self._frontend.others:  # they need the replicas until they have drained too
            await asyncio.sleep(_WATCH_SECONDS)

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
        self._frontend.signal_others(signal.SIGKILL)


def serve(settings: Settings, args: ServerArgs, http: HttpArgs) -> None:
    """Serve until a signal stops the server, or raise `EngineDeadError` if its engine dies."""
    # For start-up. uvicorn takes the signal over while it serves, and passes it on once drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logger.setLevel(http.log_level)
    allow_many_connections()
    tls = tls_context(http)
    if (dev_mode := in_dev_mode()) and not http.api_key:
        logger.warning(f"{DEV_MODE} lets any client replace the weights. Set --api-key.")
    switches = [DEV_MODE] * dev_mode + [RUNTIME_LORA] * allows_runtime_lora()
    count = count_frontends(http.api_server_count, settings.engine.data_parallel_size, switches)
    with (
        bound_sockets(http.host, http.port, count) as listeners,
        forked_frontends(listeners) as frontend,
        closing(AsyncEngine(settings, frontend.relayed_client())) as engine,
    ):
        service = GenerationService(engine, args, settings.engine.model)
        metrics = PrometheusMetrics(engine, service.model_name, frontend.shared_metrics())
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
        server = _Server(config, engine, frontend, http.shutdown_timeout)
        try:
            uvloop.run(server.run_with(metrics, logs_status=not settings.disable_log_stats))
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


async def _share_metrics(metrics: PrometheusMetrics) -> None:
    while True:
        with suppress(OSError):  # such as a full disk, which a scrape reports
            metrics.refresh()
        await asyncio.sleep(PUBLISH_SECONDS)


async def _log_status(metrics: PrometheusMetrics) -> None:
    while True:
        await asyncio.sleep(_STATUS_SECONDS)
        if line := metrics.status_line():
            logger.info("%s", line)
