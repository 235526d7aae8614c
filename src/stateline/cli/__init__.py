"""The `stateline` command. Results go to stdout, and all else to stderr.

Commands import the engine only when they run, so that `--help` answers at once.
"""

import sys
from typing import Annotated

import typer

from stateline import __version__
from stateline.cli.bench import bench
from stateline.cli.text import chat, generate
from stateline.console import console
from stateline.errors import StatelineError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut long flags short
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
for command in (generate, chat, bench):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _stateline(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """LLM inference for recurrent, hybrid and attention models."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="stateline")
    except StatelineError as error:
        console.print(f"Error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
