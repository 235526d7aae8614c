"""The routes."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stateline import __version__
from stateline.errors import InvalidArgumentError, StatelineError
from stateline.server import bodies, limits
from stateline.server.answer import Answer
from stateline.server.gate import error_response, json_response
from stateline.server.metrics import Metrics
from stateline.server.refusals import Refusal
from stateline.server.service import Service

_READ_AT_ONCE_BYTES = 2**14  # below this, parsing costs less than the trip to a thread


def build_app(service: Service, metrics: Metrics) -> FastAPI:
    # FastAPI's own pages load scripts from other hosts.
    app = FastAPI(title="Stateline", version=__version__, docs_url=None, redoc_url=None)
    schemas: dict[str, Any] = {}

    def takes(kind: type[bodies.Body]) -> dict[str, Any]:
        """Bodies are read here, under limits, so FastAPI must be told what they hold."""
        schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        content = {"application/json": {"schema": schema}}
        return {"requestBody": {"required": True, "content": content}}

    @app.exception_handler(StatelineError)
    async def refuse(_: Request, error: StatelineError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        response = error_response(Refusal(error.status_code, f"{error.detail}."))
        response.headers.update(error.headers or {})
        return response

    @app.post("/v1/completions", openapi_extra=takes(bodies.Completion))
    async def completions(request: Request) -> Response:
        service.check_room(1)
        return Answer(service, service.complete, await _read(request))

    @app.post("/v1/chat/completions", openapi_extra=takes(bodies.Chat))
    async def chat_completions(request: Request) -> Response:
        service.check_room(1)
        return Answer(service, service.chat, await _read(request))

    @app.post("/tokenize", openapi_extra=takes(bodies.Tokenize))
    async def tokenize(request: Request) -> Response:
        return json_response(await asyncio.to_thread(service.tokenize, await _read(request)))

    @app.post("/detokenize", openapi_extra=takes(bodies.Detokenize))
    async def detokenize(request: Request) -> Response:
        return json_response(await asyncio.to_thread(service.detokenize, await _read(request)))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(service.tokenizer_info())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(service.models())

    @app.get("/health")
    async def health() -> Response:
        service.driver.check_health()
        return Response()

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.driver.reset_prefix_cache()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    app.openapi()["components"] = {"schemas": schemas}
    return app


async def _read(request: Request) -> bodies.Object:
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            _check_size(len(data))
    except ClientDisconnect:
        raise InvalidArgumentError("The body was cut short.") from None
    if len(data) < _READ_AT_ONCE_BYTES:
        return bodies.read_json(bytes(data))
    return await asyncio.to_thread(bodies.read_json, bytes(data))


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise Refusal(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB.")
