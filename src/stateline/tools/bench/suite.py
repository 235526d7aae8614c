"""Starts a model, runs the chosen workloads, and gathers the report."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from stateline import __version__
from stateline.console import logger
from stateline.errors import InvalidArgumentError
from stateline.protocol.worker_messages import ModelFacts
from stateline.tools.bench.roofline import Speeds, computed_limit, measure_speeds
from stateline.tools.bench.workloads import FIGURES, Lengths, Stopwatch, Workload, find_workload

if TYPE_CHECKING:
    from stateline import LLM

_EXTENSION = "stateline.tools.bench.routing.RoutingExtension"


def run_suite(
    model: str, arguments: Mapping[str, Any], names: list[str], repeats: int
) -> dict[str, Any]:
    workloads = [find_workload(name) for name in names]
    arguments = {"skip_tokenizer_init": True, **arguments}

    started = time.perf_counter()
    from stateline import LLM  # timed, since it is part of start-up

    imported = time.perf_counter()
    llm = LLM(model, **arguments | {"worker_extension_cls": _EXTENSION})
    startup = {"import": imported - started, "total": time.perf_counter() - started}
    facts = llm.facts
    for workload in workloads:
        _check(workload, facts, takes_images=llm.image_token_id is not None)

    if arguments.get("load_format") == "dummy":
        llm.collective_rpc("spread_over_experts")
    stopwatch = Stopwatch(llm)
    first_request = stopwatch.time([Lengths(128, 8)])
    results = {}
    for workload in workloads:
        results[workload.name] = result = stopwatch.measure(workload, repeats)
        logger.info("%s: %.2f %s", workload.name, result[workload.figure], FIGURES[workload.figure])

    routing = measure_routing(llm, stopwatch) if facts.expert_parameters else None

    # Last, when the engine has given its memory back. Done first, it would warm the start-up.
    del llm, stopwatch
    speeds = measure_speeds(facts.device, facts.dtype)
    ranks = arguments.get("tensor_parallel_size", 1) * arguments.get("pipeline_parallel_size", 1)
    together = Speeds(*(speed * (1 if facts.device == "cpu" else ranks) for speed in speeds))
    for workload in workloads:
        results[workload.name]["limit"] = computed_limit(workload, facts, together, routing)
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


def measure_routing(llm: "LLM", stopwatch: Stopwatch) -> np.ndarray:
    """Return the share of decoding tokens that choose each expert."""
    llm.collective_rpc("start_counting")
    stopwatch.time([Lengths(16, 32)] * 32)
    return np.concatenate(llm.collective_rpc("shares_of_tokens"))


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
