"""What an operator sees in moments too brief to catch in a real server."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from stateline import EngineDeadError
from stateline.protocol.engine_messages import EngineStats


def status_of(app, path):
    send = AsyncMock()
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    asyncio.run(app(scope, AsyncMock(), send))
    return send.call_args_list[0].args[0]["status"]


def test_health_fails_once_the_engine_has():
    from stateline.entrypoints.server.http.routes import build_app
    from stateline.entrypoints.server.server_args import ServerArgs

    service = Mock(args=ServerArgs(["tiny"]))
    app = build_app(service, Mock())
    assert status_of(app, "/health") == 200
    service.engine.check_health.side_effect = EngineDeadError("It ended.")
    assert status_of(app, "/health") == 503


def test_only_a_busy_server_has_a_status_line():
    from stateline.entrypoints.server.http.prometheus import PrometheusMetrics

    stats = EngineStats(running=0, waiting=0, arena_usage=0.0)
    metrics = PrometheusMetrics(
        SimpleNamespace(client=SimpleNamespace(stats=lambda: stats)), "tiny"
    )
    assert metrics.status_line() is None
    stats = EngineStats(running=2, waiting=3, arena_usage=0.25)
    assert metrics.status_line().endswith("2 running, 3 waiting, arena 25.0% full")
