"""`stateline eval`."""

import json
import sys
from typing import Annotated

import typer

from stateline.cli.flags import Flags, Model, with_shared_flags
from stateline.config.arguments import check_arguments
from stateline.errors import InvalidArgumentError, StatelineError
from stateline.loading.hub import first_line


@with_shared_flags
def evaluate(
    model: Model,
    tasks: Annotated[str, typer.Option(help="lm-eval's tasks, with commas between.")],
    others: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- FLAGS]", help="Any other flags of lm-eval's."),
    ] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="Examples in a prompt.")] = None,
    limit: Annotated[
        float | None, typer.Option(min=0, help="Problems of each task, or a share of them.")
    ] = None,
    apply_chat_template: Annotated[
        bool, typer.Option("--apply-chat-template", help="Put each problem as a conversation.")
    ] = False,
    gen_kwargs: Annotated[
        str | None, typer.Option(help="Sampling settings, as temperature=0.6,top_p=0.9.")
    ] = None,
    include_path: Annotated[str | None, typer.Option(help="A folder of your own tasks.")] = None,
    output_path: Annotated[str | None, typer.Option(help="Where to save the results.")] = None,
    log_samples: Annotated[
        bool, typer.Option("--log-samples", help="Save every prompt and answer there too.")
    ] = False,
    *,
    engine: Flags,
) -> None:
    """Score a model with lm-evaluation-harness."""
    check_arguments(model, engine)  # before the wait for lm-eval's imports
    values = {
        "model": "stateline",
        "device": engine.pop("device", "auto"),
        "model_args": json.dumps({"pretrained": model, **engine}),
        "num_fewshot": num_fewshot,
        "limit": limit,
        "gen_kwargs": gen_kwargs,
        "include_path": include_path,
        "output_path": output_path,
    }
    switches = {"apply_chat_template": apply_chat_template, "log_samples": log_samples}
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += [f"--{name}" for name, is_on in switches.items() if is_on]
    _launch([*flags, "--tasks", tasks, *(others or ())])  # so `--tasks a b` works too


def _launch(flags: list[str]) -> None:
    import stateline.integrations.lm_eval  # noqa: F401 (it registers the backend)

    # isort: split
    from lm_eval.__main__ import cli_evaluate

    own_arguments, sys.argv = sys.argv, ["lm-eval", "run", *flags]
    try:
        cli_evaluate()
    except StatelineError:
        raise
    except (ValueError, OSError) as error:  # an unknown task, or data that can't be fetched
        raise InvalidArgumentError(
            f"lm-eval stopped: {first_line(error)}. Check the tasks and their data; "
            "`lm-eval ls tasks` lists the names."
        ) from error
    finally:
        sys.argv = own_arguments
