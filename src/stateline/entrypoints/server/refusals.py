"""Errors in OpenAI's shape."""

from typing import Any

from stateline.errors import (
    ContextLengthError,
    EngineDeadError,
    GenerationError,
    InvalidArgumentError,
    StatelineError,
)

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "service_unavailable_error",
}


class Refusal(StatelineError):
    """An error with an HTTP status of its own, and perhaps one of OpenAI's error codes."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class FieldError(InvalidArgumentError):
    """A bad value in one field of a request, which the reply names as its `param`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def describe(error: StatelineError) -> tuple[int, dict[str, Any]]:
    """Return the status and the body that report an error."""
    status, code, param = 400, None, None
    match error:
        case Refusal():
            status, code = error.status, error.code
        case FieldError():
            param = error.field
        case ContextLengthError():
            code = "context_length_exceeded"
        case GenerationError():
            status = 500
        case EngineDeadError():
            status = 503
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}
