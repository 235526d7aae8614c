"""The groups of flags that commands share."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from stateline.arguments import ARGUMENTS, FIXED

Flags = dict[str, Any]  # those that were given, under their Python names
Command = Callable[..., None]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")]

_SHORT_NAMES = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}


def _json_or_text(value: str) -> object:
    """Leaves it to the argument's own check to say what is wrong with a value."""
    with suppress(json.JSONDecodeError):
        return json.loads(value)
    return value


def _flag(name: str, kind: Any, **options: Any) -> inspect.Parameter:
    spelling = "--" + name.replace("_", "-")
    if kind is bool:
        spelling += f"/--no-{spelling[2:]}"
    elif kind is dict:
        kind, options = str, {"parser": _json_or_text, "metavar": "JSON", **options}
    option = typer.Option(spelling, *_SHORT_NAMES.get(name, []), show_default=False, **options)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_ENGINE = [
    _flag(name, argument.flag_type, help=argument.help) for name, argument in ARGUMENTS.items()
] + [
    _flag(name, bool if isinstance(fixed.accepted[-1], bool) else dict, hidden=True)
    for name, fixed in FIXED.items()
]
_SAMPLING = [
    _flag(name, kind, help=text)
    for name, kind, text in [
        ("temperature", float, "0 is greedy."),
        ("top_p", float, "Keep the likeliest tokens that add up to this probability."),
        ("top_k", int, "Keep this many of the likeliest tokens."),
        ("min_p", float, "Keep tokens at least this likely, relative to the likeliest."),
        ("max_tokens", int, "The most tokens to generate."),
        ("min_tokens", int, "Don't stop before this many tokens."),
        ("stop", list[str], "Stop at this string. May be repeated."),
        ("ignore_eos", bool, "Go on past the end-of-sequence token."),
        ("presence_penalty", float, "Subtracted from tokens already generated."),
        ("frequency_penalty", float, "Subtracted each time a token was generated."),
        ("repetition_penalty", float, "Above 1, discourages tokens already in the text."),
    ]
]
_GROUPS = {"sampling": _SAMPLING, "engine": _ENGINE}


def with_shared_flags(command: Command) -> Command:
    """Show typer a command's `engine` and `sampling` parameters as their groups of flags."""
    parameters = inspect.signature(command).parameters
    groups = {name: flags for name, flags in _GROUPS.items() if name in parameters}
    own = [parameter for name, parameter in parameters.items() if name not in groups]

    def run(**values: Any) -> None:
        for group, flags in groups.items():
            given = {flag.name: values.pop(flag.name) for flag in flags}
            values[group] = {name: value for name, value in given.items() if value is not None}
        command(**values)

    shared = [flag for flags in groups.values() for flag in flags]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    return run
