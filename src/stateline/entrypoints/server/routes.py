"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from stateline import __version__
from stateline.entrypoints.server import bodies
from stateline.entrypoints.server.admission import Admission
from stateline.entrypoints.server.answer import Answer, LargeJson
from stateline.entrypoints.server.gate import error_response, json_response
from stateline.entrypoints.server.metrics import Metrics
from stateline.entrypoints.server.refusals import Refusal
from stateline.entrypoints.server.reply import Reply
from stateline.entrypoints.server.service import Service
from stateline.entrypoints.server.uploads import Uploads
from stateline.errors import StatelineError


def build_app(service: Service, metrics: Metrics) -> FastAPI:
    # FastAPI's own pages load scripts from other hosts.
    app = FastAPI(title="Stateline", version=__version__, docs_url=None, redoc_url=None)
    schemas: dict[str, Any] = {}
    uploads = Uploads()
    admission = Admission(service.driver, service.options.max_queued_sequences)

    def takes(kind: type[bodies.Body]) -> dict[str, Any]:
        """Bodies are read here, under limits, so FastAPI must be told what they hold."""
        schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        content = {"application/json": {"schema": schema}}
        return {"requestBody": {"required": True, "content": content}}

    async def generate(
        request: Request, prepare: Callable[[bodies.Object, int | None], Awaitable[Reply]]
    ) -> Response:
        client = request.state.client
        admission.check_room(client, 1)  # before any work is spent on the body
        async with uploads.read(request) as fields:
            reply = await prepare(fields, client.key)
        return Answer(reply, admission.running(client, reply.jobs))

    async def convert(request: Request, work: Callable[[bodies.Object], bodies.Object]) -> Response:
        async with uploads.read(request) as fields:
            return LargeJson(await asyncio.to_thread(work, fields))

    @app.exception_handler(Exception)
    async def report_bug(_: Request, error: Exception) -> Response:
        message = f"The server failed with {type(error).__name__}. Its log has the details."
        return error_response(Refusal(500, message))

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
        return await generate(request, service.complete)

    @app.post("/v1/chat/completions", openapi_extra=takes(bodies.Chat))
    async def chat_completions(request: Request) -> Response:
        return await generate(request, service.chat)

    @app.post("/tokenize", openapi_extra=takes(bodies.Tokenize))
    async def tokenize(request: Request) -> Response:
        return await convert(request, service.tokenize)

    @app.post("/detokenize", openapi_extra=takes(bodies.Detokenize))
    async def detokenize(request: Request) -> Response:
        return await convert(request, service.detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(service.tokenizer_info())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(service.models())

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(service.model(name))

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
