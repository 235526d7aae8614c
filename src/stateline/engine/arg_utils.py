"""`LLM`'s arguments as one object, where vLLM's programs import it from."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields, make_dataclass
from typing import TYPE_CHECKING, Any, Self

from stateline.config.flag_table import LLM_ARGUMENTS, SHORT_FLAGS, as_flag
from stateline.config.flag_table.kinds import Obeyed

if TYPE_CHECKING:
    _Fields = Any
else:
    _Fields = make_dataclass(
        "Fields", [(name, Any, None) for name in ("model", *LLM_ARGUMENTS)], repr=False
    )


class EngineArgs(_Fields):
    """A dataclass with a field for each of `LLM`'s arguments. None stands for its default.

    Values are checked when an engine starts from it.
    """

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Give a program's parser `--model`, and the flags that `LLM` obeys."""
        parser.add_argument("--model", help="A hub name or a folder.")
        for name, flag in LLM_ARGUMENTS.items():
            if isinstance(flag, Obeyed):
                others = [short for short, meant in SHORT_FLAGS.items() if meant == name]
                parse = json.loads if flag.flag_type is dict else flag.flag_type
                how = {"action": BooleanOptionalAction} if parse is bool else {"type": parse}
                parser.add_argument(as_flag(name), *others, help=flag.help, **how)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name, None) for field in fields(cls)})


class AsyncEngineArgs(EngineArgs):
    """The same arguments, for `AsyncLLM.from_engine_args`."""
