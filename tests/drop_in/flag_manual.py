"""Prints docs/flags.md, from the flag table. `make docs` runs this."""

from collections import defaultdict

from stateline.config.flag_table import OFFLINE_FLAGS, SHORT_FLAGS, UNOBEYED_FLAGS, as_flag
from stateline.config.flag_table.engine_flags import ENGINE_FLAGS
from stateline.config.flag_table.kinds import Ignored, Obeyed, Refused
from stateline.config.flag_table.server_flags import HTTP_FLAGS, SERVICE_FLAGS

OPENING = """\
# Flags

Every flag of vLLM 0.36's `serve` is [obeyed](#obeyed), [accepted with a line in the log](#accepted)
or [refused by name](#refused). So is every argument of its `LLM`, where the names have underscores.
[cli.md](cli.md#spelling) gives the ways to spell them.

`make docs` writes this page from the table in `src/stateline/config/flag_table/`.

## Obeyed"""


def manual():
    sections = [
        OPENING,
        "By `LLM` and every command. [api.md](api.md#llmmodel-) gives the defaults.",
        obeyed(ENGINE_FLAGS),
        "By `serve` and `run-batch`. [serving.md](serving.md#flags) gives the defaults.",
        obeyed(SERVICE_FLAGS),
        "By `serve` alone.",
        obeyed(HTTP_FLAGS),
        "## Accepted",
        "They pick among vLLM's own kernels, loaders and tunings, or ask for what happens anyway.",
        table(["Flags", "No effect, because"], grouped(UNOBEYED_FLAGS, Ignored)),
        "## Refused",
        "They would change an answer or a guard. A switch that is off, an empty value and a value "
        "in brackets are accepted.",
        table(["Flags", "Because", "Instead"], grouped(UNOBEYED_FLAGS, Refused)),
        "## The server's flags in `LLM`",
        table(
            ["Arguments", ""],
            [
                [", ".join(f"`{name}`" for name in OFFLINE_FLAGS if is_obeyed(name)), "Obeyed."],
                *([n, f"Accepted. {why}"] for n, why in grouped(OFFLINE_FLAGS, Ignored, str)),
                *([n, f"Refused. {a} {b}"] for n, a, b in grouped(OFFLINE_FLAGS, Refused, str)),
            ],
        ),
    ]
    return "\n\n".join(sections) + "\n"


def is_obeyed(name):
    return isinstance(OFFLINE_FLAGS[name], Obeyed)


def obeyed(flags):
    rows = []
    for name, flag in flags.items():
        values = ", ".join(f"`{value}`" for value in flag.ignored_values)
        rows.append([named(name), flag.help + f" Accepted as `auto`: {values}." * bool(values)])
    return table(["Flag", ""], rows)


def grouped(flags, kind, spell=as_flag):
    """Return a row for each reason: the flags that have it, the reason, and any remedy."""
    groups = defaultdict(list)
    for name, flag in sorted(flags.items(), key=lambda item: item[0]):
        if isinstance(flag, kind):
            texts = (flag.reason, flag.remedy) if kind is Refused else (flag.reason,)
            accepted = [*map(str, flag.accepted), *flag.harmless_keys] if kind is Refused else []
            groups[texts].append(named(name, spell) + f" ({', '.join(accepted)})" * bool(accepted))
    return [[", ".join(names), *map(sentence, texts)] for texts, names in groups.items()]


def named(name, spell=as_flag):
    others = [short for short, meant in SHORT_FLAGS.items() if meant == name]
    return " or ".join(f"`{spelling}`" for spelling in (spell(name), *others))


def sentence(text):
    is_name = text.startswith("vLLM") or "_" in text.split()[0]
    return (text if is_name else text[0].upper() + text[1:]).replace("<", "&lt;") + "."


def table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


if __name__ == "__main__":
    print(manual(), end="")
