"""`stateline verify`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from stateline.cli.flags import APP_SETTINGS, AsJson, Flags, ImageFiles, Model, with_shared_flags
from stateline.cli.spelling import FlexibleCommand
from stateline.config.arguments import check_arguments, require_raw_logprobs
from stateline.console import logger
from stateline.errors import InvalidArgumentError

_STATUSES = {"mismatch": 1, "unverified": 3}  # 2 is a mistake in the command line


@with_shared_flags
def verify(
    model: Model,
    texts: Annotated[
        list[str] | None, typer.Option("--prompt", help="A prompt of your own. May be repeated.")
    ] = None,
    prompt_file: Annotated[
        Path | None,
        typer.Option(
            "--prompts", exists=True, dir_okay=False, help="A file with a prompt on each line."
        ),
    ] = None,
    image_files: ImageFiles = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 32,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FLAGS", help='Other engine flags, as "--dtype float16". May be repeated.'
        ),
    ] = None,
    as_json: AsJson = False,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", dir_okay=False, help="Draw the error by layer here.")
    ] = None,
    *,
    engine: Flags,
) -> None:
    """Compare the engine with a reference, layer by layer, and with itself.

    With --batch-invariant, check instead that no batch, chunk, cache or draft changes a bit.
    The status is 1 for a mismatch, and 3 if the model can't be compared.
    """
    settings = require_raw_logprobs(check_arguments(model, engine), "verify")
    others = {
        flags: check_arguments(model, engine | _read_engine_flags(flags)).engine
        for flags in against or ()
    }
    if plot_file and settings.engine.batch_invariant:
        raise InvalidArgumentError("--plot draws errors, and --batch-invariant compares only bits.")
    if plot_file:
        from stateline.tools.verify import plot

        plot.check_destination(plot_file)
    from stateline.tools.verify import invariance, verification
    from stateline.tools.verify.prompt_file import read_prompt_file
    from stateline.tools.verify.table import print_report

    prompts = [*(texts or ()), *(read_prompt_file(prompt_file) if prompt_file else ())]
    images = [file.read_bytes() for file in image_files or ()]
    if settings.engine.batch_invariant:
        bits = invariance.verify_invariance(
            settings, prompts, images, max_tokens=max_tokens, against=others
        )
        if as_json:
            print(json.dumps(bits.as_json(), indent=1))
        else:
            bits.print()
        raise typer.Exit(_STATUSES.get(bits.verdict, 0))
    report = verification.verify(settings, prompts, images, max_tokens=max_tokens, against=others)
    if as_json:
        print(json.dumps(report.as_json(), indent=1))
    else:
        print_report(report)
    if plot_file and report.layers:
        plot.draw(report, plot_file)
    elif plot_file:
        logger.warning("No layer was compared, so nothing is drawn.")
    raise typer.Exit(_STATUSES.get(report.verdict, 0))


def _read_engine_flags(flags: str) -> Flags:
    """Parse the text of one `--against`."""

    @with_shared_flags
    def collect(*, engine: Flags) -> Flags:
        return engine

    parser = typer.Typer(add_help_option=False, **APP_SETTINGS)
    parser.command(cls=FlexibleCommand, add_help_option=False)(collect)
    remedy = 'Quote engine flags, as in --against "--dtype float16".'
    try:
        given = parser(shlex.split(flags), prog_name="--against", standalone_mode=False)
    except Exception as error:  # typer's own copy of click doesn't export its errors
        problem = getattr(error, "format_message", error.__str__)().rstrip(".")
        raise InvalidArgumentError(f"In --against: {problem}. {remedy}") from None
    if not given:
        raise InvalidArgumentError(f"--against is empty. {remedy}")
    return given
