"""Reads flags' values as vLLM writes them: sizes with a suffix, and `--config` files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from stateline.config.flag_table.spelt_values import integer_or_size
from stateline.errors import InvalidArgumentError


def parse_integer(text: str) -> int | str:
    """Parse an integer or a size. "auto" is left for the argument's own check."""
    if text.lower() == "auto":
        return "auto"
    with suppress(ValueError):
        return integer_or_size(text)
    raise typer.BadParameter(
        f"{text!r} is not an integer, or a size such as 1.5k (1,500) or 2K (2,048)."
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
