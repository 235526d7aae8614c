"""Errors in OpenAI's shape."""

from typing import Any

from stateline.errors import EngineDeadError, StatelineError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "service_unavailable_error",
}


class Refusal(StatelineError):
    """An error whose status isn't 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def describe(error: StatelineError) -> tuple[int, dict[str, Any]]:
    """Return the status and the body that report an error."""
    status = 503 if isinstance(error, EngineDeadError) else 400
    if isinstance(error, Refusal):
        status = error.status
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": status}}
