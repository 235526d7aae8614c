"""Rewrites a command line from vLLM's many spellings into the one that typer reads.

Flags that aren't obeyed are dealt with here, so typer and `--help` never see them.
"""

import json
import re
from collections import deque
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from typer.core import TyperCommand, TyperOption

from stateline.cli.flag_values import read_config_file
from stateline.config.flag_table import FLAGS, SHORT_FLAGS, UNOBEYED_FLAGS, as_flag, check_flags
from stateline.config.flag_table.spelt_values import json_or_text

_INVERSES = {"enable": "disable", "disable": "enable"}
_MOST_DOTS = 32


class _SpellingError(Exception):
    """The command line can't be parsed."""


class FlexibleCommand(TyperCommand):
    """A command that takes the table's flags in any of vLLM's spellings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        try:
            args = _respell(args, options)
        except _SpellingError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, args)


def _respell(words: list[str], options: list[TyperOption]) -> list[str]:
    line = _CommandLine(options)
    line.read(words)
    if path := line.flags.pop("config", None):
        from_file = _CommandLine(options)
        model = from_file.read_config(read_config_file(path))
        line.flags, line.own = from_file.flags | line.flags, from_file.own + line.own
        if model and not line.positionals and "--model" not in line.own:
            line.positionals.append(model)
    line.flags.pop("config", None)  # one file doesn't lead to another

    obeyed, unobeyed = [], {}
    for name, value in line.flags.items():
        if value == "None":  # the default
            continue
        if name in line.obeyed:
            obeyed += _write(name, value)
        else:
            unobeyed[name] = json_or_text(value) if isinstance(value, str) else value
    check_flags(unobeyed, UNOBEYED_FLAGS, as_flag)
    return [*line.own, *obeyed, "--", *line.positionals]


def _write(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [as_flag(name if value else f"no_{name}")]
    values = value if isinstance(value, list) else [value]
    return [f"{as_flag(name)}={each}" for each in values]


class _CommandLine:
    """Sorts words into the table's `flags`, the command's `own` options, and `positionals`."""

    def __init__(self, options: list[TyperOption]) -> None:
        self.flags: dict[str, Any] = {}  # a switch's state, a value's text, or a list of texts
        self.own: list[str] = []
        self.positionals: list[str] = []
        self.obeyed = {option.name for option in options if option.name in FLAGS}
        self._own_takes_value = {
            spelling: not option.is_flag
            for option in options
            if option.name not in FLAGS and option.name != "config"
            for spelling in (*option.opts, *option.secondary_opts)
        }
        offered = self.obeyed | UNOBEYED_FLAGS.keys()
        self._types = {name: FLAGS[name].flag_type for name in FLAGS if name in offered}
        self._types["config"] = str
        self._spellings = _spellings(self._types)

    def read(self, given: Iterable[str]) -> None:
        words = deque(given)
        while words:
            word = words.popleft()
            if word == "--":
                self.positionals += words
                return
            if word.startswith("-") and word != "-":
                self._read_flag(re.sub(r"^-O(?=\w)", "-O=", word), words)
            else:
                self.positionals.append(word)

    def read_config(self, config: dict[str, Any]) -> str | None:
        """Read a file's flags, and return the model that it names."""
        model = config.pop("model", None)
        for key, value in config.items():
            if value is False and as_flag(key) in self._own_takes_value:
                continue
            try:
                text = json.dumps(value, default=str) if isinstance(value, dict | list) else value
            except (TypeError, ValueError):  # a key that JSON can't have, or a loop of references
                raise _SpellingError(f"In --config, {key} can't be written as JSON.") from None
            if isinstance(value, bool):
                self.read([f"--{key}" if value else f"--no-{key}"])
            else:
                self.read([f"--{key}={text}"])
        return None if model is None else str(model)

    def _read_flag(self, word: str, following: deque[str]) -> None:
        head, has_value, value = word.partition("=")
        spelling, *keys = head.split(".")
        spelling = spelling.replace("_", "-")
        if spelling in self._own_takes_value and not keys:
            self.own += [spelling, value] if has_value else [spelling]
            if has_value and not self._own_takes_value[spelling]:
                raise _SpellingError(f"{spelling} takes no value.")
            if self._own_takes_value[spelling] and not has_value:
                self.own.append(_take_value(spelling, following, may_be_flag=True))
            return

        name, is_on = self._find(spelling)
        flag_type = self._types[name]
        if flag_type is bool:
            if has_value or keys:
                raise _SpellingError(f"{spelling} takes no value.")
            self.flags[name] = is_on
            return
        value = value if has_value else _take_value(spelling, following)
        if keys:
            self.flags[name] = _with_key(spelling, self.flags.get(name, "{}"), keys, value)
        elif flag_type == list[str]:
            listed = json_or_text(value)
            values = list(map(str, listed)) if isinstance(listed, list) else [value]
            while not has_value and following and not following[0].startswith("-"):
                values.append(following.popleft())
            self.flags[name] = self.flags.get(name, []) + values
        else:
            self.flags[name] = value

    def _find(self, spelling: str) -> tuple[str, bool]:
        """Return the flag that is meant, and whether it is turned on.

        Last words may be left out, as in `--tensor-parallel`, if only one flag begins so.
        """
        if spelling in self._spellings:
            return self._spellings[spelling]
        if spelling in map(as_flag, FLAGS):
            raise _SpellingError(f"{spelling} is a flag of serve, and not of this command.")
        longer = {it for whole, it in self._spellings.items() if whole.startswith(f"{spelling}-")}
        if len(longer) == 1:
            return longer.pop()
        nearest = get_close_matches(spelling, [*self._spellings, *self._own_takes_value], n=1)
        remedy = f" Did you mean {nearest[0]}?" if nearest else ""
        raise _SpellingError(f"No such option: {spelling}.{remedy}")


def _spellings(types: dict[str, Any]) -> dict[str, tuple[str, bool]]:
    """Return each spelling's flag, and whether it turns that on."""
    spellings = {short: (name, True) for short, name in SHORT_FLAGS.items() if name in types}
    for name, flag_type in types.items():
        spellings[as_flag(name)] = name, True
        if flag_type is bool:
            spellings[as_flag(f"no_{name}")] = name, False
            verb, _, rest = name.partition("_")
            if verb in _INVERSES:
                spellings[as_flag(f"{_INVERSES[verb]}_{rest}")] = name, False
                spellings[as_flag(f"no_{_INVERSES[verb]}_{rest}")] = name, True
    return spellings


def _take_value(spelling: str, following: deque[str], *, may_be_flag: bool = False) -> str:
    if not following or (following[0].startswith("--") and not may_be_flag):
        raise _SpellingError(f"{spelling} needs a value.")
    return following.popleft()


def _with_key(spelling: str, so_far: object, keys: list[str], text: str) -> str:
    """Return a flag's JSON, with `--flag.a.b text` put into it. A last key `b+` extends a list."""
    if len(keys) > _MOST_DOTS:
        raise _SpellingError(f"{spelling} has more than {_MOST_DOTS} nested keys.")
    whole = section = json_or_text(str(so_far))
    *parents, last = keys
    for key in parents:
        section = section.setdefault(key, {}) if isinstance(section, dict) else None
    if not isinstance(section, dict):
        raise _SpellingError(f"{spelling} already has a value where {'.'.join(keys)} would go.")
    if last.endswith("+"):
        before = section.get(last[:-1], [])
        section[last[:-1]] = [*(before if isinstance(before, list) else [before]), *text.split(",")]
    else:
        section[last] = json_or_text(text)
    return json.dumps(whole)
