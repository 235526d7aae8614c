"""The FastAPI application: a route for each codec, and those that generate nothing."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from stateline import __version__
from stateline.entrypoints.server.codecs import CODECS, utility_routes
from stateline.entrypoints.server.codecs.codec import Codec
from stateline.entrypoints.server.codecs.openai_protocol import DetokenizeRequest, TokenizeRequest
from stateline.entrypoints.server.generation.admission import AdmissionController
from stateline.entrypoints.server.generation.service import GenerationService
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics
from stateline.entrypoints.server.http.sending import (
    CancellableResponse,
    error_response,
    json_response,
    send_generation,
    send_large_json,
)
from stateline.entrypoints.server.http.uploads import Uploads
from stateline.entrypoints.server.http_errors import HTTPError
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import StatelineError


def build_app(service: GenerationService, metrics: PrometheusMetrics) -> FastAPI:
    # FastAPI's own pages load scripts from other hosts.
    app = FastAPI(title="Stateline", version=__version__, docs_url=None, redoc_url=None)
    schemas: dict[str, Any] = {}
    uploads = Uploads()
    admission = AdmissionController(service.engine, service.args.max_queued_sequences)

    def takes(kind: type[BaseModel]) -> dict[str, Any]:
        """Describe a body for /openapi.json. `uploads` reads it, so FastAPI never sees it."""
        schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        content = {"application/json": {"schema": schema}}
        return {"requestBody": {"required": True, "content": content}}

    def add_api(path: str, codec_type: type[Codec[Any]]) -> None:
        name = path.removeprefix("/v1/").replace("/", "_")

        @app.post(path, name=name, openapi_extra=takes(codec_type.body_type))
        async def generate(request: Request) -> Response:
            client = request.state.client
            admission.check_room(client, 1)  # before any work is spent on the body
            async with uploads.read(request) as fields:
                codec = await codec_type.prepare(service, fields, client.key_index)
            running = admission.running(client, codec.generation.requests)
            return CancellableResponse(partial(send_generation, codec, running))

    async def convert(
        request: Request, work: Callable[[GenerationService, JsonObject], JsonObject]
    ) -> Response:
        async with uploads.read(request) as fields:
            content = await asyncio.to_thread(work, service, fields)
        return CancellableResponse(partial(send_large_json, content))

    @app.exception_handler(Exception)
    async def report_bug(request: Request, error: Exception) -> Response:
        message = f"The server failed with {type(error).__name__}. Its log has the details."
        return error_response(HTTPError(500, message), request.scope["path"])

    @app.exception_handler(StatelineError)
    async def report_error(request: Request, error: StatelineError) -> Response:
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def report_bad_route(request: Request, error: HTTPException) -> Response:
        response = await report_error(request, HTTPError(error.status_code, f"{error.detail}."))
        response.headers.update(error.headers or {})
        return response

    for path, codec_type in CODECS.items():
        add_api(path, codec_type)

    @app.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        return await convert(request, utility_routes.tokenize)

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        return await convert(request, utility_routes.detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(utility_routes.tokenizer_info(service))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(utility_routes.model_list(service))

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(utility_routes.model_card(service, name))

    @app.get("/health")
    async def health() -> Response:
        service.engine.check_health()
        return Response()

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.engine.reset_prefix_cache()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    app.openapi()["components"] = {"schemas": schemas}
    return app
