"""The error of a call that failed in another process, which that process has survived."""

from typing import NamedTuple

from stateline import errors
from stateline.console import logger


class RemoteError(NamedTuple):
    """One of Stateline's errors keeps its class. Any other becomes a `WorkerCallError`."""

    error_class: str  # a name in stateline.errors
    message: str

    @classmethod
    def of(cls, error: Exception) -> "RemoteError":
        name = type(error).__name__
        if type(error) is getattr(errors, name, None):
            return cls(name, str(error))
        logger.error("A call to the workers failed.", exc_info=error)
        return cls("WorkerCallError", f"A worker raised {error!r}. The log has the traceback.")

    def rebuild(self) -> errors.StatelineError:
        return getattr(errors, self.error_class)(self.message)
