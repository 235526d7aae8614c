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
from stateline.entrypoints.async_rollouts import AsyncRollouts
from stateline.entrypoints.server.codecs import CODECS
from stateline.entrypoints.server.codecs.anthropic_messages import MessagesCodec
from stateline.entrypoints.server.codecs.anthropic_protocol import CountTokensRequest
from stateline.entrypoints.server.codecs.chat_completions import chat_prompt
from stateline.entrypoints.server.codecs.codec import Codec
from stateline.entrypoints.server.codecs.openai_protocol import (
    DetokenizeRequest,
    TokenizeRequest,
)
from stateline.entrypoints.server.codecs.request_body import read_body
from stateline.entrypoints.server.generation.admission import AdmissionController
from stateline.entrypoints.server.generation.service import (
    GenerationService,
    decode_prompt,
    render_chat,
)
from stateline.entrypoints.server.http.lora_routes import add_lora_routes
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics
from stateline.entrypoints.server.http.rollout_routes import add_rollout_routes
from stateline.entrypoints.server.http.sending import (
    CancellableResponse,
    error_response,
    json_response,
    send_generation,
    send_large_json,
)
from stateline.entrypoints.server.http.uploads import Uploads
from stateline.entrypoints.server.http_errors import FieldError, HTTPError
from stateline.entrypoints.server.json_input import JsonObject
from stateline.errors import StatelineError
from stateline.frontend.tokenization.tokenizer import EncodeOptions, require_tokenizer
from stateline.frontend.validation import check_in_vocabulary

_RANK_HEADER = "X-data-parallel-rank"  # with which a router in front chooses the replica


def build_app(
    service: GenerationService,
    metrics: PrometheusMetrics,
    has_openapi: bool = True,
    dev_mode: bool = False,
) -> FastAPI:
    # FastAPI's own pages load scripts from other hosts.
    app = FastAPI(
        title="Stateline",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        openapi_url="/openapi.json" if has_openapi else None,
    )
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
            client, request_id = request.state.client, request.state.request_id
            admission.check_room(client, 1)  # before any work is spent on the body
            async with uploads.read(request) as fields:
                try:
                    codec = await codec_type.prepare(service, fields, client.key_index, request_id)
                except StatelineError as error:
                    if events := codec_type.refusal_events(fields, error):
                        request.state.error = error
                        return Response(events, media_type="text/event-stream")
                    raise
            service.engine.pin(codec.generation.requests, _RANK_HEADER, _asked_rank(request))
            for state in codec.generation.requests:
                state.trace_headers = request.headers
            running = admission.running(client, codec.generation.requests)
            return CancellableResponse(partial(send_generation, request, codec, running))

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
    add_lora_routes(app, service.adapters, uploads)

    @app.post("/v1/messages/count_tokens", openapi_extra=takes(CountTokensRequest))
    async def count_tokens(request: Request) -> Response:
        async with uploads.read(request) as fields:
            asked = await asyncio.to_thread(MessagesCodec.decode_count, fields)
            count = await service.count_tokens(asked, request.state.client.key_index)
        return json_response({"input_tokens": count})

    @app.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        return await convert(request, _tokenize)

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        return await convert(request, _detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        pretrained = require_tokenizer(service.engine.tokenizer, "This route").pretrained
        info = {
            "tokenizer_class": type(pretrained).__name__,
            "chat_template": service.args.chat_template or pretrained.chat_template,
        }
        return json_response(info | pretrained.special_tokens_map)

    @app.get("/v1/models")
    async def models() -> Response:
        names = *service.args.served_model_name, *service.adapters.by_name
        cards = [_model_card(service, name) for name in names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_served(name)
        return json_response(_model_card(service, name))

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        service.engine.check_health()
        return Response()

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": metrics.totals().server_load})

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

    if dev_mode:
        add_rollout_routes(app, AsyncRollouts(service.engine), uploads)

    app.openapi()["components"] = {"schemas": schemas}
    return app


def _asked_rank(request: Request) -> int | str | None:
    given = request.headers.get(_RANK_HEADER)
    return int(given) if given and given.isdecimal() and len(given) < 10 else given


def _model_card(service: GenerationService, name: str) -> JsonObject:
    served = service.adapters.by_name.get(name)
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "stateline",
        "root": served.request.lora_path if served else service.model_path,
        "parent": served.request.base_model_name if served else None,
        "max_model_len": service.engine.facts.max_model_len,
    }


def _tokenize(service: GenerationService, fields: JsonObject) -> JsonObject:
    body = read_body(TokenizeRequest, fields)
    if body.model:
        service.check_served(body.model)
    tokenizer = require_tokenizer(service.engine.tokenizer, "Tokenising")
    if body.prompt is not None and body.messages:
        raise FieldError("messages", "Give prompt or messages, but not both.")
    if body.prompt is not None:
        adds = body.add_special_tokens is not False
        tokens = tokenizer.encode(body.prompt, add_special_tokens=adds)
    else:
        # Clients count a chat's tokens to learn by how much it is too long.
        encoding = EncodeOptions(bool(body.add_special_tokens), must_fit=False)
        tokens = render_chat(chat_prompt(body), tokenizer, service.args, encoding).token_ids
    names = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": service.engine.facts.max_model_len,
        "tokens": tokens,
        "token_strs": names,
    }


def _detokenize(service: GenerationService, fields: JsonObject) -> JsonObject:
    body = read_body(DetokenizeRequest, fields)
    if body.model:
        service.check_served(body.model)
    tokenizer = require_tokenizer(service.engine.tokenizer, "Detokenising")
    size = max(tokenizer.backend.get_vocab_size(), service.engine.facts.vocab_size)
    check_in_vocabulary("tokens", body.tokens, size)
    return {"prompt": decode_prompt(tokenizer, body.tokens)}
