"""The groups of flags that commands share."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from stateline.cli.flag_values import parse_integer
from stateline.config.flag_table import SHORT_FLAGS, as_flag, check_flags
from stateline.config.flag_table.engine_flags import ENGINE_FLAGS
from stateline.config.flag_table.kinds import Obeyed
from stateline.config.flag_table.server_flags import HTTP_FLAGS, SERVICE_FLAGS
from stateline.config.flag_table.spelt_values import json_or_text

Flags = dict[str, Any]  # those that were given, under their Python names
Command = Callable[..., Any]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
ImageFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--image", exists=True, dir_okay=False, help="An image to look at. May be repeated."
    ),
]

APP_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,  # rich's tables cut long flags short
    "context_settings": {
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
}
_VARIABLES = {
    "api_key": ["STATELINE_API_KEY", "VLLM_API_KEY"],
    "host": ["STATELINE_HOST"],
    "log_level": ["VLLM_LOGGING_LEVEL"],
}
_PARSERS: dict[type, dict[str, Any]] = {
    int: {"parser": parse_integer, "metavar": "INTEGER"},
    dict: {"parser": json_or_text, "metavar": "JSON"},
}


def _flag(name: str, kind: Any, text: str) -> Parameter:
    spelling = as_flag(name) + (f"/{as_flag(f'no_{name}')}" if kind is bool else "")
    others = [short for short, meant in SHORT_FLAGS.items() if meant == name]
    settings = {"envvar": _VARIABLES.get(name), **_PARSERS.get(kind, {})}
    option = typer.Option(spelling, *others, help=text, show_default=False, **settings)
    annotation = Annotated[(str if kind in _PARSERS else kind) | None, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flags(table: Mapping[str, Obeyed]) -> list[Parameter]:
    return [_flag(name, flag.flag_type, flag.help) for name, flag in table.items()]


# `FlexibleCommand` reads the file. This only puts the flag in the help.
_CONFIG = _flag("config", str, "A YAML file of flags. The command line overrides it.")
_SAMPLING = [
    _flag("temperature", float, "0 is greedy."),
    _flag("top_p", float, "Keep the likeliest tokens that add up to this probability."),
    _flag("top_k", int, "Keep this many of the likeliest tokens."),
    _flag("min_p", float, "Keep tokens at least this likely, relative to the likeliest."),
    _flag("max_tokens", int, "The most tokens to generate."),
    _flag("min_tokens", int, "Don't stop before this many tokens."),
    _flag("stop", list[str], "Stop at this string. May be repeated."),
    _flag("ignore_eos", bool, "Go on past the end-of-sequence token."),
    _flag("presence_penalty", float, "Subtracted from tokens already generated."),
    _flag("frequency_penalty", float, "Subtracted each time a token was generated."),
    _flag("repetition_penalty", float, "Above 1, discourages tokens already in the text."),
]
_CHECKED_HERE = {
    "http": HTTP_FLAGS,
    "service": SERVICE_FLAGS,
}  # `check_arguments` does the engine's
_GROUPS = {
    "sampling": _SAMPLING,
    **{group: _flags(table) for group, table in _CHECKED_HERE.items()},
    "engine": [*_flags(ENGINE_FLAGS), _CONFIG],
}


def with_shared_flags(command: Command) -> Command:
    """Show typer a command's `engine`, `sampling`, `service` and `http` as groups of flags."""
    parameters = signature(command).parameters
    groups = {name: flags for name, flags in _GROUPS.items() if name in parameters}
    own = [parameter for name, parameter in parameters.items() if name not in groups]

    def run(**values: Any) -> Any:
        for group, flags in groups.items():
            given = {flag.name: values.pop(flag.name) for flag in flags}
            values[group] = {name: value for name, value in given.items() if value is not None}
            if group in _CHECKED_HERE:
                values[group] = check_flags(values[group], _CHECKED_HERE[group], as_flag)
        return command(**values)

    shared = [flag for flags in groups.values() for flag in flags]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = Signature(own + shared)  # type: ignore[attr-defined]
    return run
