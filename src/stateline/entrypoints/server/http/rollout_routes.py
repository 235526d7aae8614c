"""The routes with which a trainer pauses the engine, puts it to sleep and gives it new weights."""

import os
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from stateline.config import checks
from stateline.entrypoints.async_rollouts import AsyncRollouts
from stateline.entrypoints.server.codecs.request_body import RequestBody, read_body
from stateline.entrypoints.server.http.sending import json_response
from stateline.entrypoints.server.http.uploads import Uploads

DEV_MODE = "VLLM_SERVER_DEV_MODE"


class CollectiveRpcRequest(RequestBody):
    method: str
    timeout: float | None = None
    args: list[Any] = Field([])
    kwargs: dict[str, Any] = Field({})


def in_dev_mode() -> bool:
    return checks.one_of(DEV_MODE, os.environ.get(DEV_MODE) or "0", ("0", "1")) == "1"


def add_rollout_routes(app: FastAPI, rollouts: AsyncRollouts, uploads: Uploads) -> None:
    @app.post("/sleep")
    async def sleep(level: str = "1", mode: str = "abort") -> Response:
        number = int(checks.one_of("level", level, ("0", "1", "2")))
        await rollouts.sleep(number, mode)
        return json_response({"status": "sleeping", "level": number})

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        tags = request.query_params.getlist("tags") or None
        is_awake = await rollouts.wake_up(tags)
        return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await rollouts.is_sleeping()})

    @app.post("/pause")
    async def pause(mode: str = "abort", clear_cache: str = "true") -> Response:
        given = checks.one_of("clear_cache", clear_cache.lower(), ("true", "false", "1", "0"))
        await rollouts.pause_generation(mode=mode, clear_cache=given in ("true", "1"))
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        await rollouts.resume_generation()
        return json_response({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await rollouts.is_paused()})

    @app.post("/collective_rpc")
    async def collective_rpc(request: Request) -> Response:
        async with uploads.read(request) as fields:
            body = read_body(CollectiveRpcRequest, fields)
        results = await rollouts.collective_rpc(body.method, body.timeout, body.args, body.kwargs)
        # As in vLLM, a result that is no dict or list is sent as text.
        shown = [it if isinstance(it, dict | list | None) else str(it) for it in results]
        return json_response({"results": shown})
