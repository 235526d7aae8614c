"""Starts a model, runs the chosen workloads, and gathers the report."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from stateline import __version__
from stateline.console import logger
from stateline.tools.bench.roofline import computed_limit, measure_speeds
from stateline.tools.bench.workloads import (
    FIGURES,
    Lengths,
    Stopwatch,
    check_images,
    check_length,
    find_workload,
)


def run_suite(
    model: str, arguments: Mapping[str, Any], names: list[str], repeats: int
) -> dict[str, Any]:
    workloads = [find_workload(name) for name in names]
    arguments = {"skip_tokenizer_init": True, **arguments}

    started = time.perf_counter()
    from stateline import LLM  # timed, since it is part of start-up

    imported = time.perf_counter()
    llm = LLM(model, **arguments)
    startup = {"import": imported - started, "total": time.perf_counter() - started}
    facts = llm.facts
    for workload in workloads:
        check_length(workload, facts.max_model_len)
        check_images(workload, llm)
        if workload.figure == "ms_per_step" and len(workload.requests) > facts.max_num_seqs:
            logger.warning(
                "Only %d sequences run at once, so each step of %s is really several.",
                facts.max_num_seqs,
                workload.name,
            )

    stopwatch = Stopwatch(llm)
    first_request = stopwatch.time([Lengths(128, 8)])
    results = {}
    for workload in workloads:
        results[workload.name] = result = stopwatch.measure(workload, repeats)
        logger.info("%s: %.2f %s", workload.name, result[workload.figure], FIGURES[workload.figure])

    # Last, when the engine has given its memory back. Done first, it would warm the start-up.
    del llm, stopwatch
    speeds = measure_speeds(facts.device, facts.dtype)
    for workload in workloads:
        results[workload.name]["limit"] = computed_limit(workload, facts, speeds)
    return {
        "model": model,
        "arguments": arguments,
        "versions": {"stateline": __version__, "torch": version("torch")},
        "facts": asdict(facts),
        "device": speeds._asdict(),
        "startup_s": startup,
        "first_request_s": first_request,
        "workloads": results,
    }
