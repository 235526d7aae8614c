"""The server's errors, and the HTTP status of each. A codec gives an error its API's shape."""

from stateline.errors import (
    EngineDeadError,
    EngineUnavailableError,
    GenerationError,
    InvalidArgumentError,
    NotEnoughMemoryError,
    StatelineError,
    WorkerCallError,
)


class HTTPError(StatelineError):
    """An error with an HTTP status of its own, and perhaps a code that clients act on."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class FieldError(InvalidArgumentError):
    """A bad value in one field of a request, which the reply names."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def http_status(error: StatelineError) -> int:
    match error:
        case HTTPError():
            return error.status
        case GenerationError() | WorkerCallError():
            return 500
        case EngineDeadError() | EngineUnavailableError() | NotEnoughMemoryError():
            return 503
    return 400
