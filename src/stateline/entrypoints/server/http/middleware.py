"""The middleware that every request passes through."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from stateline.entrypoints.server.generation.admission import ClientId
from stateline.entrypoints.server.http.sending import error_response
from stateline.entrypoints.server.http_errors import HTTPError

_OPEN_PATHS = ("/health", "/ping", "/load", "/metrics")  # probes and scrapers have no key


class RootPathMiddleware:
    """Takes `--root-path` off the paths that have it, since not every proxy does."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._root_path = app, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{self._root_path}/"):
            scope = {**scope, "path": scope["path"].removeprefix(self._root_path)}
        await self._app(scope, receive, send)


class AuthenticationMiddleware:
    """Checks the API key, and puts a `ClientId` in `request.state`."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, key = self._app, self._find_key(dict(scope["headers"]))
        if self._keys and key is None and scope["path"] not in _OPEN_PATHS:
            message = "Send the API key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
            app = error_response(HTTPError(401, message, "invalid_api_key"), scope["path"])
        scope["state"]["client"] = ClientId(key, scope["client"] and scope["client"][0])
        await app(scope, receive, send)

    def _find_key(self, headers: dict[bytes, bytes]) -> int | None:
        """Return the place of the client's key. Claude Code may send a stale one beside it."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token if scheme.lower() == b"bearer" else None
        for given in (bearer, headers.get(b"x-api-key")):
            matches = [given is not None and hmac.compare_digest(given, key) for key in self._keys]
            if any(matches):
                return matches.index(True)
        return None
