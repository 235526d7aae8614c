"""Starts a model, runs the chosen workloads, and gathers the report."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from stateline import __version__
from stateline.console import logger
from stateline.errors import InvalidArgumentError
from stateline.protocol.worker_messages import ModelFacts
from stateline.tools.bench.roofline import computed_limit, measure_speeds
from stateline.tools.bench.workloads import FIGURES, Lengths, Stopwatch, Workload, find_workload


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
        _check(workload, facts, takes_images=llm.image_token_id is not None)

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
        "facts": asdict(replace(facts, lora_targets=None)),
        "device": speeds._asdict(),
        "startup_s": startup,
        "first_request_s": first_request,
        "workloads": results,
    }


def _check(workload: Workload, facts: ModelFacts, *, takes_images: bool) -> None:
    needed = max(prompt + output for prompt, output in workload.requests)
    if facts.max_model_len is not None and needed > facts.max_model_len:
        raise InvalidArgumentError(
            f"{workload.name} needs sequences of {needed} tokens, and max_model_len is "
            f"{facts.max_model_len}. Raise it, or choose other workloads."
        )
    if workload.with_images and not takes_images:
        raise InvalidArgumentError(
            f"{workload.name} needs a model that takes images, and Stateline runs "
            f"{facts.architecture} on text only. Choose other workloads."
        )
    if workload.figure == "ms_per_step" and len(workload.requests) > facts.max_num_seqs:
        logger.warning(
            f"Only {facts.max_num_seqs} sequences run at once, so each step of {workload.name} is "
            "really several."
        )
