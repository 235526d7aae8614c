"""Reads config.json one checked value at a time."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from stateline.errors import ModelLoadError

# A key, or its spellings in order of precedence. A dot reaches into a nested object.
Key = str | tuple[str, ...]

_ABSENT: Any = object()
_GENERATION_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}  # no model file reads these
_NESTED_SIZE = "text_config.hidden_size"


class Config:
    """A model's config under the user's `hf_overrides`, which win in whichever spelling.

    A null counts as absent, and a key without a default is required.
    """

    def __init__(
        self, stored: Mapping[str, Any], overrides: Mapping[str, Any], prefix: str = ""
    ) -> None:
        self.stored = stored
        self.overrides = overrides
        self.prefix = prefix
        self.keys_read: set[str] = set()
        self._nested: dict[str, Config] = {}

    def size(self, key: Key, default: int | None = None) -> int:
        return self._read(key, default, "a positive integer", lambda v: _is_integer(v) and v > 0)

    def count(self, key: Key, default: int) -> int:
        return self._read(key, default, "an integer from 0 up", lambda v: _is_integer(v) and v >= 0)

    def number(self, key: Key, default: float | None = None) -> float:
        return self._read(
            key, default, "a positive number", lambda v: _is_number(v) and 0 < v < math.inf
        )

    def flag(self, key: Key, default: bool) -> bool:
        """A null is refused if the default is true, since transformers may read it as false."""
        if default and self.is_null(key):
            spellings = (key,) if isinstance(key, str) else key
            name = self.prefix + next(filter(self.is_null, spellings))
            raise config_error(f"{name} is null, but must be true or false")
        return self._read(key, default, "true or false", lambda v: isinstance(v, bool))

    def choice(self, key: Key, options: Collection[str], default: str) -> str:
        wanted = " or ".join(map(_show, options))
        return self._read(key, default, wanted, lambda v: isinstance(v, str) and v in options)

    def names(self, key: Key) -> list[str]:
        return self._read(key, [], "a list of names", _list_of(lambda v: isinstance(v, str)))

    def indices(self, key: Key) -> list[int]:
        are_indices = _list_of(lambda v: _is_integer(v) and v >= 0)
        return self._read(key, [], "a list of integers from 0 up", are_indices)

    def interval(self, key: Key, default: tuple[float, float]) -> tuple[float, float]:
        def is_interval(value: Any) -> bool:
            return _list_of(_is_number)(value) and len(value) == 2 and value[0] <= value[1]

        low, high = self._read(key, default, "two numbers, the lower first", is_interval)
        return float(low), float(high)

    def section(self, key: Key) -> "Config":
        values = self._read(key, {}, "an object", lambda v: isinstance(v, Mapping))
        return Config(values, {}, prefix=f"{self._find(key)[0]}.")

    def nested(self, key: str, *, takes_outer_overrides: bool = False) -> "Config":
        """A sub-model's config, such as `text_config`, whose keys are overridden one by one.

        With `takes_outer_overrides`, top-level overrides apply to it as well, and so do the
        top-level keys of a flat config.
        """
        stored, overrides = (
            Config(values, {}).section(key).stored for values in (self.stored, self.overrides)
        )
        prefix = f"{key}." if stored or not takes_outer_overrides else ""
        if takes_outer_overrides and "hidden_size" not in stored:
            stored = {**self.stored, **stored}
        outer = self.overrides if takes_outer_overrides else {}
        part = self._nested[key] = Config(stored, {**outer, **overrides}, prefix)
        self.keys_read.add(key)
        if takes_outer_overrides:
            part.keys_read = self.keys_read
        return part

    def unknown_overrides(self) -> list[str]:
        """The overridden keys that the file doesn't have, and that nothing has read."""
        levels = [(self.prefix, self, self.overrides)]
        for key, part in self._nested.items():
            levels.append((f"{key}.", part, self.overrides.get(key) or {}))
        return sorted(
            f"{prefix}{key}"
            for prefix, level, given in levels
            for key in given.keys() - level.stored.keys() - level.keys_read - _GENERATION_KEYS
        )

    def get(self, key: Key) -> Any:
        """The value unchecked, or None."""
        return self._find(key)[1]

    def has(self, key: Key) -> bool:
        return self.get(key) is not None

    def numbers(self, key: Key, default: list[float]) -> list[float]:
        """A list of positive numbers, as long as `default`."""
        are_positive = _list_of(lambda v: _is_number(v) and 0 < v < math.inf)
        wanted = f"a list of {len(default)} positive numbers"
        return self._read(
            key, default, wanted, lambda v: are_positive(v) and len(v) == len(default)
        )

    def is_null(self, key: Key) -> bool:
        """Whether a key is there but null, for the few where that isn't the same as absent."""
        spellings, levels = (key,) if isinstance(key, str) else key, (self.overrides, self.stored)
        found = (_look_up(values, spelling) for values in levels for spelling in spellings)
        return not self.has(key) and None in found

    def refuse_unless(self, key: Key, *supported: Any, feature: str) -> None:
        """Raise an error if a key turns on a `feature` that Stateline doesn't implement."""
        name, value = self._find(key)
        if value is not None and value not in supported:
            raise ModelLoadError(
                f"The config sets {name} to {_show(value)}, but Stateline doesn't implement "
                f"{feature}. Use a model without it or, if the key is wrong, correct it in "
                "config.json or hf_overrides."
            )

    def _read(self, key: Key, default: Any, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        name, value = self._find(key)
        if value is None and default is not None:
            # The default would be another model's size.
            if key == "hidden_size" and _look_up(self.stored, _NESTED_SIZE) is not _ABSENT:
                raise config_error("the sizes are inside text_config, but belong at the top level")
            return default
        if value is None or not is_valid(value):
            found = "missing" if value is None else _show(value)
            raise config_error(f"{name} is {found}, but must be {wanted}")
        return value

    def _find(self, key: Key) -> tuple[str, Any]:
        spellings = (key,) if isinstance(key, str) else key
        self.keys_read.update(spellings)
        for spelling in spellings:
            if (value := _look_up(self.overrides, spelling)) is not _ABSENT:
                return self.prefix + spelling, value
        for spelling in spellings:
            if (value := _look_up(self.stored, spelling)) not in (_ABSENT, None):
                return self.prefix + spelling, value
        return self.prefix + spellings[0], None


def config_error(problem: str) -> ModelLoadError:
    return ModelLoadError(
        f"In the model's config, {problem}. Correct it in config.json or hf_overrides."
    )


def divide(total: int, parts: int, total_name: str, parts_name: str) -> int:
    """The quotient of two of a config's sizes, which must leave nothing over."""
    if total % parts:
        raise config_error(f"{total_name} ({total}) is not a multiple of {parts_name} ({parts})")
    return total // parts


def _look_up(values: Any, path: str) -> Any:
    for part in path.split("."):
        if not isinstance(values, Mapping) or part not in values:
            return _ABSENT
        values = values[part]
    return values


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return _is_integer(value) or isinstance(value, float)


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


def _show(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
