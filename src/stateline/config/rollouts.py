"""The arguments of `sleep`, `wake_up`, `pause_generation` and `collective_rpc`, checked."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from stateline.config import checks
from stateline.errors import InvalidArgumentError

MemoryTag = Literal["weights", "kv_cache"]
PauseMode = Literal["abort", "wait", "keep"]

CALL_SECONDS = 3600  # a call to the workers that takes longer has hung


def sleep_level(level: object, enable_sleep_mode: bool) -> int:
    if (checked := checks.integer("level", level, low=0, high=2)) and not enable_sleep_mode:
        raise InvalidArgumentError(
            f"Sleep at level {checked} needs an engine that was started with enable_sleep_mode."
        )
    return checked


def pause_mode(mode: object) -> PauseMode:
    return checks.one_of("mode", mode, get_args(PauseMode))


def wake_tags(tags: object) -> list[str]:
    known = [*get_args(MemoryTag), "scheduling"]
    given = [] if tags is None else checks.items("tags", tags, "a list")
    return [checks.one_of("Each tag", tag, known) for tag in given] or known


def worker_call(
    method: object, timeout: object, args: object, kwargs: object
) -> tuple[str | Callable[..., Any], float, list[Any], dict[str, Any]]:
    seconds = CALL_SECONDS if timeout is None else timeout
    return (
        method if callable(method) else checks.text("method", method),
        checks.number("timeout", seconds, low=0, high=CALL_SECONDS, exclude_low=True),
        checks.items("args", args, "a tuple"),
        checks.mapping("kwargs", {} if kwargs is None else kwargs),
    )
