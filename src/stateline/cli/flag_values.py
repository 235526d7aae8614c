"""Reads flags' values as vLLM writes them: sizes with a suffix, JSON, and `--config` files."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import typer

from stateline.errors import InvalidArgumentError

_SIZE = r"\d{1,20}[KMGT]|\d{1,20}(?:\.\d{1,20})?[kmgt]"
_STRING_OR_SIZE = re.compile(rf'"(?:[^"\\]|\\.)*"?|(?<![\w.])({_SIZE})\b')


def parse_integer(text: str) -> int | str:
    """Parse an integer or a size. "auto" is left for the argument's own check."""
    if text.lower() == "auto":
        return "auto"
    with suppress(ValueError):
        return _size(text) if re.fullmatch(_SIZE, text) else int(text)
    raise typer.BadParameter(
        f"{text!r} is not an integer, or a size such as 1.5k (1,500) or 2K (2,048)."
    )


def json_or_text(text: str) -> Any:
    """Parse JSON, in which a number may be a size. Other text is left for the argument's check."""
    spelt_out = _STRING_OR_SIZE.sub(lambda it: str(_size(it[1])) if it[1] else it[0], text)
    with suppress(ValueError, RecursionError):
        return json.loads(spelt_out)
    return text


def _size(text: str) -> int:
    """A lower-case suffix is a power of 1000, and an upper-case one a power of 1024."""
    number, suffix = text[:-1], text[-1]
    return int(
        Decimal(number) * (1000 if suffix.islower() else 1024) ** " kmgt".index(suffix.lower())
    )


def read_config_file(path: str) -> dict[str, Any]:
    """Return a YAML file's flags, without those that are null."""
    import yaml  # only here, so that `--help` stays quick

    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise InvalidArgumentError(f"Can't read --config {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message would quote the line, which may hold an API key.
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}" if mark else ""
        raise InvalidArgumentError(f"--config {path} isn't valid YAML{place}.") from None
    if not isinstance(config, dict | None):
        raise InvalidArgumentError(f"--config {path} must have a 'flag: value' on each line.")
    return {str(key): value for key, value in (config or {}).items() if value is not None}
