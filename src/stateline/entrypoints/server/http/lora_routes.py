"""The routes that load and unload adapters. They exist only if the environment asks for them."""

import os

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from stateline.config import checks
from stateline.console import logger
from stateline.entrypoints.server import request_limits as limits
from stateline.entrypoints.server.generation.served_adapters import ServedAdapters
from stateline.entrypoints.server.http.uploads import Uploads
from stateline.entrypoints.server.http_errors import FieldError
from stateline.entrypoints.server.json_input import JsonObject

RUNTIME_LORA = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def allows_runtime_lora() -> bool:
    return os.environ.get(RUNTIME_LORA, "").strip().lower() in ("1", "true")


def add_lora_routes(app: FastAPI, adapters: ServedAdapters, uploads: Uploads) -> None:
    if not allows_runtime_lora():
        return
    logger.warning(
        f"{RUNTIME_LORA} is set: every client can load adapters from this machine's folders."
    )

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        async with uploads.read(request) as fields:
            name, path = _text(fields, "lora_name"), _text(fields, "lora_path")
            replaces = checks.flag("load_inplace", fields.get("load_inplace") or False)
        await adapters.load(name, path, replaces=replaces)
        logger.info("Loaded the adapter %r from %r.", name, path)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        async with uploads.read(request) as fields:
            name = _text(fields, "lora_name")
        await adapters.unload(name)
        logger.info("Unloaded the adapter %r.", name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _text(fields: JsonObject, name: str) -> str:
    text = checks.text(name, fields.get(name))
    if len(text) > limits.ADAPTER_CHARACTERS or not text.isprintable():
        message = f"{name} must be at most {limits.ADAPTER_CHARACTERS:,} printable characters."
        raise FieldError(name, message)
    return text
