"""Times Stateline or vLLM on a model with experts, by the clock and by the GPU's busy time.

    python benchmarks/either_engine.py stateline|vllm FOLDER REPORT [--engine JSON]

FOLDER needs only a config.json. Both engines get the workloads of `stateline bench`, with tokens
spread over the experts, at temperature 1. The busy time is from a second run, under the profiler.
It leaves out the waits for the host, which are most of the difference between hosts.
"""

import json
import os
from importlib import import_module
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Annotated, Any

import torch
import typer
from gpu_time import busy_seconds
from torch.profiler import ProfilerActivity, profile

from stateline.tools.bench.roofline import computed_limit, measure_speeds
from stateline.tools.bench.routing import RoutingExtension
from stateline.tools.bench.suite import measure_routing
from stateline.tools.bench.workloads import Lengths, Stopwatch, Workload, find_workload

WORKLOADS = "prefill,prefill32k,prefill128k,decode1,decode64,decode256,decode32k,mixed"
ARGUMENTS = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 131_072,
    "max_num_seqs": 384,
}
NO_NETWORK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}


class Profiling:
    """A worker's extension. vLLM's worker is in another process."""

    def begin_kernel_times(self) -> None:
        self._kernel_profiler = profile(activities=[ProfilerActivity.CUDA])
        self._kernel_profiler.start()

    def end_kernel_times(self) -> dict[str, float]:
        self._kernel_profiler.stop()
        return dict(busy_seconds(self._kernel_profiler).most_common())


class ForStateline(Profiling, RoutingExtension):
    pass


class ForVLLM(Profiling):
    model_runner: Any  # the worker's

    @torch.inference_mode()
    def spread_over_experts(self) -> None:
        """vLLM's random weights are all tiny, so that every token would choose the same experts."""
        for name, weight in self.model_runner.get_model().named_parameters():
            if "embed_tokens" in name:
                weight.normal_()
            elif "norm" in name and name.endswith("weight"):
                weight.fill_(1)
            elif name.endswith(".gate.weight"):
                weight.normal_(std=weight.shape[1] ** -0.5)
            elif name.endswith("e_score_correction_bias"):
                weight.zero_()


class Clock(Stopwatch):
    def __init__(self, package: ModuleType, llm: Any, vocab_size: int) -> None:
        self._package, self._llm = package, llm
        self._random, self._vocabulary = Random(0), range(vocab_size)

    def sampling_params(self, tokens: int) -> Any:
        return self._package.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)

    def busy(self, requests: list[Lengths]) -> dict[str, float]:
        self._llm.collective_rpc("begin_kernel_times")
        self.time(requests)
        return self._llm.collective_rpc("end_kernel_times")[0]

    def by_kernel_time(self, workload: Workload) -> dict[str, Any]:
        """Return the workload's figure if the GPU never waited, and its costliest kernels."""
        requests = workload.requests
        kernels = self.busy(requests)
        seconds = sum(kernels.values())
        if workload.figure == "ms_per_step":
            first = self.busy([Lengths(prompt, 1) for prompt, _ in requests])
            figure = 1e3 * (seconds - sum(first.values())) / (requests[0].output - 1)
        else:
            inputs, outputs = map(sum, zip(*requests, strict=True))
            figure = (inputs if workload.figure == "input_tok_s" else outputs) / seconds
        shares = {name: round(part / seconds, 4) for name, part in list(kernels.items())[:12]}
        return {"by_kernel_time": figure, "kernels": shares}


def main(
    name: Annotated[str, typer.Argument(metavar="stateline|vllm")],
    folder: Path,
    report_file: Path,
    engine: Annotated[str, typer.Option(help="More of LLM's arguments, as JSON.")] = "{}",
    workloads: str = WORKLOADS,
) -> None:
    os.environ.update(NO_NETWORK)
    package, is_ours = import_module(name), name == "stateline"
    arguments = ARGUMENTS | ({} if is_ours else {"enable_prefix_caching": False})
    arguments |= json.loads(engine)
    extension = "either_engine." + ("ForStateline" if is_ours else "ForVLLM")
    llm = package.LLM(str(folder), worker_extension_cls=extension, **arguments)
    llm.collective_rpc("spread_over_experts")
    vocab_size = llm.facts.vocab_size if is_ours else llm.model_config.get_vocab_size()
    clock = Clock(package, llm, vocab_size)
    chosen = [find_workload(it) for it in workloads.split(",")]
    report = {"engine": f"{name} {package.__version__}", "arguments": arguments, "workloads": {}}

    def record(workload: Workload, figures: dict[str, Any]) -> None:
        report["workloads"].setdefault(workload.name, {}).update(figures)
        report_file.write_text(json.dumps(report, indent=1) + "\n")

    for workload in chosen:
        is_brief = workload.name in ("prefill", "prefill32k")
        record(workload, clock.measure(workload, repeats=5 if is_brief else 1))
    for workload in chosen:  # after all the others, since a profiler leaves launches slower
        record(workload, clock.by_kernel_time(workload))
    if is_ours:
        facts, routing = llm.facts, measure_routing(llm, clock)
        del llm, clock
        speeds = measure_speeds(facts.device, facts.dtype)
        report["device"] = {"name": facts.device_name, **speeds._asdict()}
        for workload in chosen:
            record(workload, {"limit": computed_limit(workload, facts, speeds, routing)})


if __name__ == "__main__":
    typer.run(main)
