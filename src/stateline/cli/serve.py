"""`stateline serve` and `stateline run-batch`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stateline.cli.flags import Flags, with_shared_flags
from stateline.config import checks
from stateline.config.arguments import Settings, check_arguments
from stateline.console import logger

if TYPE_CHECKING:
    from stateline.entrypoints.server.server_args import ServerArgs

LIST_FLAGS = ("--api-key", "--served-model-name", "--allowed-media-domains")

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder.")
]
ModelFlag = Annotated[str | None, typer.Option("--model", help="Another way to give MODEL.")]
# vLLM's flags that have nothing to do here.
_IgnoredSwitch = Annotated[bool | None, typer.Option(hidden=True)]
_IgnoredValue = Annotated[str | None, typer.Option(hidden=True)]


@with_shared_flags
def serve(
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar=["STATELINE_API_KEY", "VLLM_API_KEY"], help="The keys to accept."),
    ] = None,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that open requests get after SIGTERM.")
    ] = 30,
    disable_log_requests: _IgnoredSwitch = None,
    disable_uvicorn_access_log: _IgnoredSwitch = None,
    enable_prompt_tokens_details: _IgnoredSwitch = None,
    enable_tokenizer_info_endpoint: _IgnoredSwitch = None,
    mamba_cache_mode: _IgnoredValue = None,
    uvicorn_log_level: _IgnoredValue = None,
    *,
    service: Flags,
    engine: Flags,
) -> None:
    """Serve a model through OpenAI's API."""
    for flag, given, reason in [
        ("--swap-space", engine.pop("swap_space", None), "preempted sequences are recomputed"),
        ("--disable-log-requests", disable_log_requests, "prompts are unlogged by default"),
        ("--disable-uvicorn-access-log", disable_uvicorn_access_log, "there is no access log"),
        ("--enable-prompt-tokens-details", enable_prompt_tokens_details, "usage always has them"),
        ("--enable-tokenizer-info-endpoint", enable_tokenizer_info_endpoint, "it is always on"),
        ("--uvicorn-log-level", uvicorn_log_level, "uvicorn logs only warnings and errors"),
        ("--mamba-cache-mode", mamba_cache_mode, "recurrent state is kept in one way"),
    ]:
        if given is not None:
            logger.warning("%s has no effect: %s.", flag, reason)
    keys = [checks.text("--api-key", key) for key in api_key or ()]
    settings, args = _read_flags(model, model_flag, service, engine)
    from stateline.entrypoints.server.http import launcher

    launcher.serve(
        settings,
        args,
        host=checks.text("--host", host),
        port=port,
        api_keys=keys,
        drain_seconds=shutdown_timeout,
        logs_status=not engine.get("disable_log_stats"),
    )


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
    # Only the engine's process needs torch, so transformers is stopped from importing it here.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    service.setdefault("served_model_name", [settings.engine.model])
    return settings, ServerArgs(**service)
