"""Gives each HTTP request an id, counts it, and logs it if it fails."""

import logging
import re
import time
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stateline.console import logger
from stateline.entrypoints.server.codecs import CODECS
from stateline.entrypoints.server.http.prometheus import PrometheusMetrics
from stateline.entrypoints.server.http_errors import HTTPError, http_status
from stateline.errors import StatelineError

_UNCOUNTED_PATHS = ("/health", "/ping", "/load", "/metrics", "/version")  # as in vLLM
_PLAIN_ID = re.compile(rb"[!-~]{1,200}")
_QUOTED = re.compile(r"""(?<!\w)(['"])(\\.|[^\\])*?(\1|\\?$)""", re.DOTALL)
# A sentence's colon brings in another library's words, which may repeat a request unquoted.
_AFTER_COLON = re.compile(r"( \S+:) .*", re.DOTALL)
_MOST_CHARACTERS = 500  # of a path or a message in the log
_CLIENT_LEFT = 499  # nginx's status for a request that was given up before any reply


class RequestLogMiddleware:
    """Puts `request_id` in `request.state`, and reads any `error` from there at the end.

    Unless it `logs_requests`, it logs only failures, and leaves out what their messages quote.
    """

    def __init__(self, app: ASGIApp, metrics: PrometheusMetrics, *, logs_requests: bool) -> None:
        self._app, self._metrics, self._logs_requests = app, metrics, logs_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        request_id = given.decode() if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        scope["state"]["request_id"] = request_id
        started, status, is_complete, bug = time.monotonic(), _CLIENT_LEFT, False, None

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            else:
                is_complete = not message.get("more_body")
            await send(message)

        load = int(scope["path"] in CODECS)
        self._metrics.server_load += load
        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # the routes have answered with 500, if they still could
            bug = error
        finally:
            self._metrics.server_load -= load

        seconds = time.monotonic() - started
        if scope["path"] not in _UNCOUNTED_PATHS:
            route = getattr(scope.get("route"), "path", None)
            self._metrics.on_http_request(scope["method"], route, status, seconds)
        if outcome := self._outcome(scope, status, is_complete, bug):
            level, words = outcome
            what = f"{scope['method']} {scope['path'][:_MOST_CHARACTERS]!r}"
            line = "Request %r: %s from %s got %d after %.3f s%s"
            host = scope["client"] and scope["client"][0]
            logger.log(level, line, request_id, what, host, status, seconds, words, exc_info=bug)

    def _outcome(
        self, scope: Scope, status: int, is_complete: bool, bug: Exception | None
    ) -> tuple[int, str] | None:
        """Return the level and the last words of the request's line, if it has one."""
        error = scope["state"].pop("error", None)  # or an idle connection would keep its traceback
        if bug:
            return logging.ERROR, ", and met a bug."
        if error:
            where = ": " if status >= 400 else ", and its stream failed: "
            return _level(error), where + self._cause(error)
        if status >= 400 and is_complete:  # such as a refusal by CORS
            return logging.WARNING, "."
        if not is_complete:
            return logging.INFO, ", and its client left."
        if self._logs_requests and scope["path"] not in _UNCOUNTED_PATHS:
            return logging.INFO, "."
        return None

    def _cause(self, error: StatelineError) -> str:
        message = str(error)[:_MOST_CHARACTERS]
        if http_status(error) == 400 and not self._logs_requests:  # it may quote a prompt
            message = _AFTER_COLON.sub(r"\1 (hidden)", _QUOTED.sub("(hidden)", message))
        return repr(message)


def report_unread_request(metrics: PrometheusMetrics, host: str | None, error: HTTPError) -> str:
    """Count and log a request whose headers were refused. Return an id for it."""
    request_id = uuid.uuid4().hex
    metrics.on_http_request("none", None, error.status, 0)
    logger.warning("Request %r from %s got %d: %r", request_id, host, error.status, str(error))
    return request_id


def _level(error: StatelineError) -> int:
    return logging.ERROR if http_status(error) >= 500 else logging.WARNING
