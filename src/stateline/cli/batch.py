"""`stateline run-batch`."""

from pathlib import Path
from typing import Annotated

import typer

from stateline.cli.flags import Flags, with_shared_flags
from stateline.cli.serve import ModelArgument, ModelFlag, read_flags


@with_shared_flags
def run_batch(
    source: Annotated[
        Path,
        typer.Option("--input-file", "-i", exists=True, dir_okay=False, help="Requests, as JSONL."),
    ],
    target: Annotated[
        Path, typer.Option("--output-file", "-o", dir_okay=False, help="Results. A rerun resumes.")
    ],
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    replace_stale: Annotated[
        bool,
        typer.Option(
            "--replace-stale", help="Answer again where the request, model or flags have changed."
        ),
    ] = False,
    *,
    service: Flags,
    engine: Flags,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    settings, args = read_flags(model, model_flag, service, engine)
    from stateline.entrypoints.server import batch

    batch.run_batch(settings, args, source, target, replace_stale=replace_stale)
