"""The three kinds of flag: obeyed, ignored and refused."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Obeyed(NamedTuple):
    """A flag that does what it does in vLLM."""

    check: Callable[[str, Any], Any]  # returns the value as the settings hold it
    flag_type: Any  # on the command line: bool, int, float, str, dict or list[str]
    help: str
    ignored_values: tuple[str, ...] = ()  # vLLM's own kernels or loaders, which mean "auto"


class Ignored(NamedTuple):
    """A flag that changes no answer and no guard. It is accepted, with a line in the log."""

    flag_type: Any
    reason: str


class Refused(NamedTuple):
    """A flag that would change an answer or a guard, unless its value asks for nothing."""

    flag_type: Any
    reason: str
    remedy: str
    accepted: tuple[object, ...] = ()  # beside a switch that is off, and an empty value
    harmless_keys: tuple[str, ...] = ()  # a dict with no other key is ignored

    def accepts(self, value: object) -> bool:
        is_empty = isinstance(value, str | list | tuple | set | Mapping) and not value
        return value is False or is_empty or value in self.accepted


Flag = Obeyed | Ignored | Refused


def ignored(
    reason: str, *, switches: str = "", values: str = "", lists: str = ""
) -> dict[str, Flag]:
    """Return rows for the flags that are named, by whether they take no value, one or several."""
    types = _flag_types(switches, values, lists)
    return {name: Ignored(flag_type, reason) for name, flag_type in types.items()}


def refused(
    reason: str,
    remedy: str = "Leave it out",
    *,
    switches: str = "",
    values: str = "",
    lists: str = "",
    **accepted: object,
) -> dict[str, Flag]:
    """Like `ignored`. Each other keyword is a flag, with the value or values that it may have."""
    types = _flag_types(switches, values, lists)
    rows: dict[str, Flag] = {name: Refused(kind, reason, remedy) for name, kind in types.items()}
    for name, value in accepted.items():
        rows[name] = Refused(str, reason, remedy, value if isinstance(value, tuple) else (value,))
    return rows


def _flag_types(switches: str, values: str, lists: str) -> dict[str, Any]:
    groups = ((switches, bool), (values, str), (lists, list[str]))
    return {name: flag_type for names, flag_type in groups for name in names.split()}
