"""What every request passes through: it gets an id, and must show a key."""

import hmac
import re
import uuid
from typing import NamedTuple

import msgspec
from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stateline.entrypoints.server.refusals import Refusal, describe
from stateline.errors import StatelineError

_OPEN_PATHS = ("/health", "/metrics")
_PLAIN_ID = re.compile(rb"[!-~]{1,200}")


class Client(NamedTuple):
    """Who sent a request, as far as the server can tell. Routes find it in `request.state`."""

    key: int | None  # the API key's place among the server's, if it has any
    address: str | None


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: StatelineError) -> Response:
    status, content = describe(error)
    response = json_response(content, status)
    if status == 408:  # the rest of the body may never come
        response.headers["connection"] = "close"
    return response


class Gate:
    """Middleware that checks the API key, and names the request and its client."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _PLAIN_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex.encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        app, key = self._app, self._find_key(headers)
        if self._keys and key is None and scope["path"] not in _OPEN_PATHS:
            message = "Send the API key as 'Authorization: Bearer KEY'."
            app = error_response(Refusal(401, message, "invalid_api_key"))
        scope["state"]["client"] = Client(key, scope["client"] and scope["client"][0])
        await app(scope, receive, send_with_id)

    def _find_key(self, headers: dict[bytes, bytes]) -> int | None:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        matches = [hmac.compare_digest(given, key) for key in self._keys]
        return matches.index(True) if scheme.lower() == b"bearer" and any(matches) else None
