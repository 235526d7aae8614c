"""`stateline serve` and `stateline run-batch`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stateline.cli.flags import Flags, with_shared_flags
from stateline.config.arguments import Settings, check_arguments

if TYPE_CHECKING:
    from stateline.entrypoints.server.server_args import ServerArgs

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder.")
]
ModelFlag = Annotated[str | None, typer.Option("--model", help="Another way to give MODEL.")]


@with_shared_flags
def serve(
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    *,
    http: Flags,
    service: Flags,
    engine: Flags,
) -> None:
    """Serve a model through OpenAI's API.

    vLLM's other flags are accepted with a line in the log, or refused by name.
    """
    settings, args = _read_flags(model, model_flag, service, engine)
    from stateline.entrypoints.server.http import launcher
    from stateline.entrypoints.server.server_args import HttpArgs

    launcher.serve(settings, args, HttpArgs(**http))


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
    settings, args = _read_flags(model, model_flag, service, engine)
    from stateline.entrypoints.server.batch import batch_runner

    batch_runner.run_batch(settings, args, source, target, replace_stale=replace_stale)


def _read_flags(
    model: str | None, model_flag: str | None, service: Flags, engine: Flags
) -> tuple[Settings, "ServerArgs"]:
    """Check the flags that `serve` and `run-batch` share."""
    from stateline.entrypoints.server.server_args import ServerArgs

    if (model is None) == (model_flag is None):
        raise typer.BadParameter("Name the model once, as MODEL or with --model.")
    settings = check_arguments(model or model_flag, engine)
    if service.get("lora_modules") and not settings.engine.lora:
        raise typer.BadParameter("--lora-modules needs --enable-lora.")
    # Only the engine's process needs torch, so transformers is stopped from importing it here.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    service.setdefault("served_model_name", [settings.engine.model])
    return settings, ServerArgs(**service)
