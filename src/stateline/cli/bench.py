"""`stateline bench`."""

import json
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from stateline.cli.flags import Flags, Model, with_shared_flags
from stateline.config import checks
from stateline.console import stdout
from stateline.tools.bench.suite import run_suite
from stateline.tools.bench.workloads import DEFAULT_WORKLOADS, FIGURES


@with_shared_flags
def bench(
    model: Model,
    workloads: Annotated[
        str, typer.Option(help="Some of decodeN,prefill,mixed,images,chat,stem.")
    ] = ",".join(DEFAULT_WORKLOADS),
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs for each median.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    *,
    engine: Flags,
) -> None:
    """Time standard workloads, and give each figure beside the device's computed limit.

    To load a running server, see `stateline bench serve --help`.
    """
    names = [name.strip() for name in workloads.split(",") if name.strip()]
    if not names:
        raise checks.invalid("--workloads", "at least one name, such as decode1", workloads)
    report = run_suite(model, engine, names, repeats)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _print_table(report)


def _print_table(report: dict[str, Any]) -> None:
    facts, speeds = report["facts"], report["device"]
    table = Table(
        "workload", Column("measured", justify="right"), Column("limit", justify="right"), "unit"
    )
    for name, result in report["workloads"].items():
        figure = result["figure"]
        table.add_row(name, f"{result[figure]:,.2f}", f"{result['limit']:,.2f}", FIGURES[figure])

    stdout.print(f"{report['model']} in {facts['dtype']} on {facts['device_name']}")
    stdout.print(
        f"The device moves {speeds['bytes_per_s'] / 1e9:,.0f} GB/s "
        f"and multiplies at {speeds['flop_per_s'] / 1e12:,.2f} TFLOP/s."
    )
    stdout.print(
        f"Start-up took {report['startup_s']['total']:.1f} s, "
        f"and {facts['max_num_seqs']} sequences run at once."
    )
    stdout.print(table)
