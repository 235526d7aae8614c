"""Validators for single values from users. Each returns the value as a plain Python type."""

import math
import os
import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from stateline.errors import InvalidArgumentError, UnsupportedArgumentError

Choice = TypeVar("Choice", bound=str)


def invalid(name: str, expected: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise invalid(name, "an integer", value)
    whole = int(value)
    if low is not None and whole < low:
        raise invalid(name, f"at least {low}", whole)
    if high is not None and whole > high:
        raise invalid(name, f"at most {high}", whole)
    return whole


def optional_integer(name: str, value: object, low: int | None = None) -> int | None:
    return None if value is None else integer(name, value, low)


def limit(name: str, value: object) -> int | None:
    """Check an upper limit, for which -1 means none."""
    return None if integer(name, value, -1) == -1 else integer(name, value)


def number(
    name: str, value: Any, low: float, high: float = math.inf, *, exclude_low: bool = False
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise invalid(name, "a number", value)
    largest = min(high, sys.float_info.max)
    if value < low or not value <= largest or (exclude_low and value == low):  # NaN is never <=
        lower = f"above {low:g}" if exclude_low else f"at least {low:g}"
        upper = "finite" if high == math.inf else f"at most {high:g}"
        raise invalid(name, f"{lower} and {upper}", value)
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, "True or False", value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise invalid(name, "a non-empty string", value)
    return value


def name_or_path(name: str, value: object) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def folder(name: str, value: object) -> str:
    if not Path(path := name_or_path(name, value)).is_dir():
        raise invalid(name, "a folder", value)
    return path


def template(name: str, value: object) -> str:
    """Return a chat template's text, which `value` is, or is the file of."""
    given = name_or_path(name, value)
    if os.path.isfile(given):  # noqa: PTH113 (pathlib raises on a text as long as a template)
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(f"Can't read {given} as UTF-8: {error}.") from None
    if "{" not in given:
        raise invalid(name, "a file that exists, or a template's text", given)
    return given


def valid_unicode(name: str, value: str) -> str:
    """Refuse a string with a lone surrogate, which UTF-8 can't encode."""
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"{name} isn't valid Unicode at character {error.start}. Pass it as UTF-8."
        ) from None
    return value


def one_of(name: str, value: object, choices: Collection[Choice]) -> Choice:
    for choice in choices:
        if value == choice:
            return choice
    raise invalid(name, f"one of {', '.join(map(repr, choices))}", value)


def items(name: str, value: object, expected: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, expected, value)
    return list(value)


def texts(name: str, value: object) -> list[str]:
    return [text(name, each) for each in items(name, value, "a list")]


def mapping(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise invalid(name, "a dict", value)
    return dict(value)


class Fixed(NamedTuple):
    """One of vLLM's arguments that Stateline accepts only with certain values."""

    accepted: tuple[object, ...]  # the values that ask for that behaviour
    reason: str


def other_arguments(
    owner: str, given: Mapping[str, object], fixed: Mapping[str, Fixed], known: Collection[str] = ()
) -> None:
    """Refuse each argument in `given`, unless it is `known`, or `fixed` at an accepted value."""
    for name, value in given.items():
        if name in known:
            continue
        if name not in fixed:
            similar = get_close_matches(str(name), [*known, *fixed], n=1, cutoff=0.75)
            remedy = f"Did you mean {similar[0]!r}?" if similar else "Leave it out."
            raise UnsupportedArgumentError(f"{owner} doesn't take {name!r}. {remedy}")
        if value not in fixed[name].accepted:
            raise UnsupportedArgumentError(
                f"{name}={reprlib.repr(value)} isn't supported: {fixed[name].reason}. Leave it out."
            )
