"""What every request passes through: it gets an id, and must show a key."""

import hmac
import re
import uuid

import msgspec
from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stateline.errors import StatelineError
from stateline.server.refusals import Refusal, describe

_OPEN_PATHS = ("/health", "/metrics")
_PLAIN_ID = re.compile(rb"[!-~]{1,200}")


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: StatelineError) -> Response:
    status, content = describe(error)
    return json_response(content, status)


class Gate:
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

        app = self._app
        if scope["path"] not in _OPEN_PATHS and not self._admits(headers):
            app = error_response(Refusal(401, "Send the API key as 'Authorization: Bearer KEY'."))
        await app(scope, receive, send_with_id)

    def _admits(self, headers: dict[bytes, bytes]) -> bool:
        if not self._keys:
            return True
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        matches = [hmac.compare_digest(given, key) for key in self._keys]
        return scheme.lower() == b"bearer" and any(matches)
