"""The errors that a user can cause. Each message names the cause and the remedy."""


class StatelineError(Exception):
    """The base of every error that Stateline raises on purpose."""


class InvalidArgumentError(StatelineError, ValueError):
    """An argument, a sampling parameter or a prompt has a value that can't be used."""


class UnsupportedArgumentError(InvalidArgumentError, TypeError):
    """An argument is unknown, or asks for something that Stateline doesn't do."""


class ContextLengthError(InvalidArgumentError):
    """A prompt, with the output that it asks for, is longer than the model's context."""

    # If they are known: the prompt's tokens (or a lower bound), and the most that it may have.
    tokens_and_limit: tuple[int, int] | None = None


class GenerationError(StatelineError, RuntimeError):
    """One request failed while it ran, through no fault of its arguments. The others go on."""


class ModelLoadError(StatelineError, ValueError):
    """A model's files are missing, damaged, or describe something that Stateline can't run."""


class NotEnoughMemoryError(StatelineError, RuntimeError):
    """The model, or one request for it, doesn't fit on the device."""


class EngineUnavailableError(StatelineError, RuntimeError):
    """The engine is asleep, is paused, or lacks some weights. It answers again once that ends."""


class WorkerCallError(StatelineError, RuntimeError):
    """A method that `collective_rpc` called in another process raised. The engine goes on."""


class EngineDeadError(StatelineError, RuntimeError):
    """The engine's process has ended, or one of its ranks has failed, so it answers no more."""
