"""`LLM`'s arguments as one object, where vLLM's programs import it from."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields, make_dataclass
from typing import TYPE_CHECKING, Any, Self

from stateline.config.flag_table import LLM_ARGUMENTS, SHORT_FLAGS, as_flag
from stateline.config.flag_table.kinds import Obeyed
from stateline.config.flag_table.spelt_values import json_or_text

if TYPE_CHECKING:
    _Fields = Any
else:
    _Fields = make_dataclass(
        "Fields", [(name, Any, None) for name in ("model", *LLM_ARGUMENTS)], repr=False
    )

_ARGPARSE_OPTIONS: dict[Any, dict[str, Any]] = {
    bool: {"action": BooleanOptionalAction},
    int: {"type": json_or_text},
    float: {"type": float},
    str: {},
    dict: {"type": json_or_text},
    list[str]: {"nargs": "+"},
}


class EngineArgs(_Fields):
    """A dataclass with a field for each of `LLM`'s arguments. None stands for its default.

    Values are checked when an engine starts from it.
    """

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Give a program's parser `--model` and `LLM`'s flags. Its help shows the obeyed ones."""
        parser.add_argument("--model", help="A hub name or a folder.")
        for name, flag in LLM_ARGUMENTS.items():
            if name == "task":  # vLLM has dropped it, so programs may have one of their own
                continue
            shorts = [short for short, meant in SHORT_FLAGS.items() if meant == name]
            spellings = dict.fromkeys([as_flag(name), f"--{name}", *shorts])
            how = _ARGPARSE_OPTIONS[flag.flag_type]
            if isinstance(flag, Obeyed):
                parser.add_argument(*spellings, help=flag.help, **how)
            else:  # a refused flag's value is compared with the harmless ones, such as 1
                how = {"type": json_or_text} if flag.flag_type is str else how
                parser.add_argument(*spellings, help=SUPPRESS, **how)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name, None) for field in fields(cls)})


class AsyncEngineArgs(EngineArgs):
    """The same arguments, for `AsyncLLM.from_engine_args`."""
