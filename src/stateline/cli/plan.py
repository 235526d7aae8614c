"""`stateline plan`."""

import json
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from stateline.cli.flags import Flags, Model, with_shared_flags
from stateline.config import checks
from stateline.config.arguments import check_arguments
from stateline.config.flag_table import as_flag
from stateline.console import stdout

_FIGURES = [
    ("Weights", "weights_gib_per_gpu", "GiB"),
    ("Weights on the host", "offloaded_gib_per_gpu", "GiB"),
    ("Room to fetch those into", "staging_gib_per_gpu", "GiB"),
    ("Slots for LoRA adapters", "adapters_gib_per_gpu", "GiB"),
    ("Working memory (estimated)", "working_gib_per_gpu", "GiB"),
    ("Arena, for state and KV", "arena_gib_per_gpu", "GiB"),
    ("Prefix cache on the host", "host_tier_gib_per_gpu", "GiB"),
    ("State for each sequence", "state_mib_per_sequence", "MiB"),
    ("Full sliding windows for each sequence", "window_mib_per_sequence", "MiB"),
    ("KV for each token", "kv_kib_per_token", "KiB"),
    ("KV for each image or encoder input", "cross_mib_per_input", "MiB"),
]
_ALWAYS_SHOWN = ("state_mib_per_sequence", "kv_kib_per_token")


@with_shared_flags
def plan(
    model: Model,
    gpu_memory_gib: Annotated[
        float | None,
        typer.Option(help="Each GPU's memory. The default is this machine's GPU's, or else 80."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    *,
    engine: Flags,
) -> None:
    """Say what a model needs on each GPU, and how many sequences fit. Reads only its config."""
    if gpu_memory_gib is not None:
        checks.number("--gpu-memory-gib", gpu_memory_gib, low=0, high=2**20, exclude_low=True)
    config = check_arguments(model, engine).engine
    from stateline.tools.capacity.plan_report import make_plan

    report = make_plan(config, gpu_memory_gib)
    if as_json:
        print(json.dumps(report, indent=1))
        return
    _print_memory(report)
    (_print_sequences if report["fits"] else _print_alternatives)(report)


def _print_memory(report: dict[str, Any]) -> None:
    stdout.print(
        f"{report['architecture']} in {report['dtype']} on {_gpus(report)} of "
        f"{report['gpu_memory_gib']:.4g} GiB, with {report['usable_gib_per_gpu']:.2f} GiB usable"
    )
    for note in report["notes"]:
        stdout.print(note)
    staged = len(report["stages"]) > 1
    table = Table("On each GPU", Column("at most" if staged else "size", justify="right"))
    for label, key, unit in _FIGURES:
        if report[key] or key in _ALWAYS_SHOWN:
            table.add_row(label, f"{report[key]:,.2f} {unit}")
    stdout.print(table)
    if staged:
        weights = ", ".join(f"{stage['weights_gib_per_gpu']:,.2f}" for stage in report["stages"])
        stdout.print(f"Weights on each GPU, by stage: {weights} GiB")


def _print_sequences(report: dict[str, Any]) -> None:
    columns = {"count": "Sequences that fit"}
    if report["host_tier_gib_per_gpu"]:
        columns["on_host"] = "Prefixes on the host"
    table = Table(*(Column(name, justify="right") for name in ("Tokens", *columns.values())))
    for row in report["sequences"]:
        length = f"{row['length']:,}" if row["length"] else "any"
        table.add_row(length, *(f"{row[key]:,}" for key in columns))
    stdout.print(table)
    stdout.print(f"It fits, and up to {report['max_num_seqs']:,} sequences run at once.")
    if report["max_model_len"] != report["max_model_len_wanted"]:
        stdout.print(
            f"But max_model_len is cut from the config's {report['max_model_len_wanted']:,} to "
            f"{report['max_model_len']:,}. Give --max-model-len for set-ups that hold more."
        )


def _print_alternatives(report: dict[str, Any]) -> None:
    stdout.print(f"It doesn't fit. {report['problem']}")
    if not report["alternatives"]:
        stdout.print(
            "No split, FP8 or offload makes it fit. Lower --max-num-batched-tokens or "
            "--max-num-seqs, leave out --kv-cache-memory-bytes, or choose larger GPUs."
        )
        return
    stdout.print("The smallest set-ups that do:")
    for other in report["alternatives"]:
        flags = [
            as_flag(name) + ("" if value is True else f" {str(value).removesuffix('.0')}")
            for name, value in other["arguments"].items()
        ]
        stdout.print(f"  {_gpus(other)}: {' '.join(flags) or 'no split, FP8 or offload'}")
        stdout.print(
            f"    {other['weights_gib_per_gpu']:,.2f} GiB of weights on each, and room for "
            f"{other['count']:,} x {other['length']:,} tokens",
            style="dim",
        )


def _gpus(report: dict[str, Any]) -> str:
    return f"{report['gpus']} GPU" + "s" * (report["gpus"] > 1)
