"""`stateline bench` and `stateline bench serve`."""

import json
import math
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from stateline.cli.flags import APP_SETTINGS, AsJson, Flags, Model, with_shared_flags
from stateline.config import checks
from stateline.console import stdout
from stateline.errors import StatelineError
from stateline.tools.bench.suite import run_suite
from stateline.tools.bench.workloads import DEFAULT_WORKLOADS, FIGURES, Lengths

_LATENCIES = {
    "ttft_ms": "to the first token",
    "itl_ms": "between chunks",
    "tpot_ms": "a token, by request",
    "e2e_ms": "to the last token",
}

bench_serve_app = typer.Typer(**APP_SETTINGS)


@with_shared_flags
def bench(
    model: Model,
    workloads: Annotated[
        str, typer.Option(help="Some of decodeN,prefill,mixed,images,chat,stem.")
    ] = ",".join(DEFAULT_WORKLOADS),
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs for each median.")] = 3,
    as_json: AsJson = False,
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
        _print_workloads(report)


def _print_workloads(report: dict[str, Any]) -> None:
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


@bench_serve_app.command(context_settings=APP_SETTINGS["context_settings"])
def bench_serve(
    base_url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="By default, the server's first.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY")] = None,
    num_prompts: Annotated[int, typer.Option(min=1, help="Requests to send.")] = 256,
    random_input_len: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    random_output_len: Annotated[int, typer.Option(min=1, help="Tokens in each answer.")] = 256,
    request_rate: Annotated[float, typer.Option(help="Requests a second.")] = math.inf,
    max_concurrency: Annotated[int | None, typer.Option(min=1, help="The most at once.")] = None,
    seed: Annotated[int, typer.Option(help="For the prompts and their moments.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Stream random prompts from a running server, and report latency and throughput."""
    import uvloop

    from stateline.tools.bench.serving import Load, measure

    if not request_rate > 0:
        raise checks.invalid("--request-rate", "above 0", request_rate)
    requests = [Lengths(random_input_len, random_output_len)] * num_prompts
    load = Load(requests, request_rate, max_concurrency, seed)
    report = uvloop.run(measure(base_url, model, api_key, load))
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _print_latencies(report)
    if report["failed"]:
        raise StatelineError(f"{report['failed']} failed, the first with {report['first_error']}.")


def _print_latencies(report: dict[str, Any]) -> None:
    latencies = report["latencies"]
    table = Table("ms", *(Column(name, justify="right") for name in latencies["ttft_ms"]))
    for name, spread in latencies.items():
        table.add_row(_LATENCIES[name], *(f"{value:,.1f}" for value in spread.values()))
    stdout.print(
        f"{report['completed']} requests in {report['seconds']:.1f} s: "
        f"{report['requests_s']:,.2f} requests/s, {report['input_tok_s']:,.0f} input tokens/s, "
        f"{report['output_tok_s']:,.0f} output tokens/s"
    )
    stdout.print(table)
