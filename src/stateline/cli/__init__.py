"""The `stateline` command. Results go to stdout, and all else to stderr.

Commands import the engine only when they run, so that `--help` answers at once.
"""

import sys
from typing import Annotated

import typer

from stateline import __version__
from stateline.cli.bench import bench, bench_serve_app
from stateline.cli.evaluate import evaluate
from stateline.cli.flags import APP_SETTINGS
from stateline.cli.plan import plan
from stateline.cli.serve import run_batch, serve
from stateline.cli.spelling import FlexibleCommand
from stateline.cli.text import chat, generate
from stateline.cli.verify import verify
from stateline.console import console, log_with_times, logger, logs_times
from stateline.errors import StatelineError

app = typer.Typer(no_args_is_help=True, **APP_SETTINGS)
for command in (generate, chat, serve, run_batch, bench, plan, verify):
    app.command(cls=FlexibleCommand)(command)
app.command("eval", cls=FlexibleCommand)(evaluate)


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
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["serve"]:  # now, since reading the flags logs some
        log_with_times()
    try:
        if arguments[:2] == ["bench", "serve"]:  # `bench` itself takes a model there
            bench_serve_app(arguments[2:], prog_name="stateline bench serve")
        else:
            app(arguments, prog_name="stateline")
    except StatelineError as error:
        if logs_times():
            logger.error("%s", error)
        else:
            console.print(f"Error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
