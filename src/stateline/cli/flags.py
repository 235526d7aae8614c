"""The groups of flags that commands share."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from stateline.config.arguments import ARGUMENTS, FIXED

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
_SHORT_NAMES = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}


def _json_or_text(value: str) -> object:
    """Parse JSON, or return the text, so that the argument's own check reports the mistake."""
    with suppress(json.JSONDecodeError):
        return json.loads(value)
    return value


def _flag(name: str, kind: Any, text: str | None = None, **options: Any) -> Parameter:
    spelling = "--" + name.replace("_", "-")
    if kind is bool:
        spelling += f"/--no-{spelling[2:]}"
    elif kind is dict:
        kind, options = str, {"parser": _json_or_text, "metavar": "JSON", **options}
    spellings = [spelling, *_SHORT_NAMES.get(name, [])]
    option = typer.Option(*spellings, help=text, show_default=False, **options)
    annotation = Annotated[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_ENGINE = [_flag(name, argument.flag_type, argument.help) for name, argument in ARGUMENTS.items()]
_ENGINE += [
    _flag(name, bool if isinstance(fixed.accepted[-1], bool) else dict, hidden=True)
    for name, fixed in FIXED.items()
]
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
_SERVICE = [
    _flag("served_model_name", list[str], "The names that requests may give as their model."),
    _flag("chat_template", str, "A chat template's file, or its text."),
    _flag("enable_auto_tool_choice", bool, "Let the model choose tools. Needs a parser."),
    _flag("tool_call_parser", str, "The format of tool calls, such as hermes."),
    _flag("reasoning_parser", str, "The format of reasoning, such as qwen3."),
    _flag("allowed_media_domains", list[str], "The hosts that images may be fetched from."),
    _flag("allowed_local_media_path", str, "The folder that file: URLs may read."),
    _flag("max_logprobs", int, "The most log-probabilities at a position (20)."),
    _flag("max_queued_sequences", int, "The most sequences that run or wait (8192)."),
    _flag("enable_log_requests", bool, "Write prompts to the log."),
]
_GROUPS = {"sampling": _SAMPLING, "service": _SERVICE, "engine": _ENGINE}


def repeat_list_flags(arguments: list[str], flags: Collection[str]) -> list[str]:
    """Rewrite vLLM's `--flag a b` as `--flag a --flag b`, which is all that typer takes."""
    spelt_out: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument if argument.replace("_", "-") in flags else None
        elif flag and spelt_out[-1] != flag:
            spelt_out.append(flag)
        spelt_out.append(argument)
    return spelt_out


def with_shared_flags(command: Command) -> Command:
    """Show typer a command's `engine`, `sampling` and `service` parameters as groups of flags."""
    parameters = signature(command).parameters
    groups = {name: flags for name, flags in _GROUPS.items() if name in parameters}
    own = [parameter for name, parameter in parameters.items() if name not in groups]

    def run(**values: Any) -> Any:
        for group, flags in groups.items():
            given = {flag.name: values.pop(flag.name) for flag in flags}
            values[group] = {name: value for name, value in given.items() if value is not None}
        return command(**values)

    shared = [flag for flags in groups.values() for flag in flags]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = Signature(own + shared)  # type: ignore[attr-defined]
    return run
