"""A plan as plain values: what `stateline plan --json` prints."""

from typing import Any

import torch

from stateline.config.engine import EngineConfig
from stateline.loading.files import ModelFiles
from stateline.tools.capacity.alternatives import smallest_set_ups, useful_length
from stateline.tools.capacity.budget import Budget, StageBudget, make_budget
from stateline.worker.startup.device import dtype_name

_GIB, _MIB, _KIB = 2**30, 2**20, 2**10
_USUAL_GPU_GIB = 80
_LENGTHS = (256, 1024, 4096, 16384, 65536, 262144)
_SET_UP = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "quantization",
    "cpu_offload_gb",
    "max_model_len",
    "max_num_batched_tokens",
)


def make_plan(config: EngineConfig, gpu_memory_gib: float | None) -> dict[str, Any]:
    """Plan a set-up. Where stages differ, a figure for each GPU is the largest stage's."""
    gpu_memory_gib = gpu_memory_gib or _own_gpu_gib()
    gpu_bytes = int(gpu_memory_gib * _GIB)
    files = ModelFiles.open(config.model, config.revision, config.download_dir)
    budget = make_budget(config, files, gpu_bytes)
    stages, limits = [_figures(stage, budget) for stage in budget.stages], budget.limits
    others = smallest_set_ups(budget, files, gpu_bytes) if budget.problem else []
    return {
        "model": config.model,
        "architecture": budget.architecture,
        "dtype": dtype_name(budget.dtype),
        "gpus": config.num_devices,
        "replicas": config.data_parallel_size,
        "notes": config.parallelism_notes(),
        "gpu_memory_gib": gpu_memory_gib,
        "usable_gib_per_gpu": budget.allowance / _GIB,
        **{name: max(stage[name] for stage in stages) for name in stages[0]},
        "stages": stages,
        "fits": not budget.problem,
        "problem": budget.problem,
        "max_model_len": limits.max_model_len,
        "max_model_len_wanted": budget.wanted_length,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "max_num_seqs": 0 if budget.problem else limits.max_num_seqs,
        "sequences": [_counts(budget, length) for length in _lengths(budget)],
        "alternatives": [_alternative(other) for other in others],
    }


def _own_gpu_gib() -> float:
    if not torch.cuda.is_available():
        return _USUAL_GPU_GIB
    return torch.cuda.get_device_properties().total_memory / _GIB


def _figures(stage: StageBudget, budget: Budget) -> dict[str, float]:
    layout = stage.layout
    encoded = layout.cross_pages(budget.limits.encoder_length) * layout.page_bytes
    return {
        "weights_gib_per_gpu": stage.weights / _GIB,
        "offloaded_gib_per_gpu": stage.offloaded / _GIB,
        "staging_gib_per_gpu": stage.staging / _GIB,
        "adapters_gib_per_gpu": stage.adapters / _GIB,
        "working_gib_per_gpu": stage.working / _GIB,
        "arena_gib_per_gpu": budget.pages * layout.page_bytes / _GIB,
        "host_tier_gib_per_gpu": budget.host_pages * layout.page_bytes / _GIB,
        "state_mib_per_sequence": stage.state / _MIB,
        "window_mib_per_sequence": stage.window / _MIB,
        "kv_kib_per_token": stage.kv_per_token / _KIB,
        "cross_mib_per_input": encoded / _MIB,
    }


def _lengths(budget: Budget) -> list[int | None]:
    """List the lengths to report. None is any length, for a model without attention."""
    longest = budget.limits.max_model_len
    if not (budget.stages[0].layout.grows and longest):
        return [None]
    return [*(length for length in _LENGTHS if length < longest), longest]


def _counts(budget: Budget, length: int | None) -> dict[str, int | None]:
    counts = {"length": length, "count": budget.sequences(length or 0)}
    if budget.host_pages:
        counts["on_host"] = budget.prefixes_on_host(length or 0)
    return counts


def _alternative(budget: Budget) -> dict[str, Any]:
    config, unset, length = budget.config, EngineConfig(""), useful_length(budget)
    arguments = {name: getattr(config, name) for name in _SET_UP}
    return {
        "arguments": {name: v for name, v in arguments.items() if v != getattr(unset, name)},
        "gpus": config.num_devices,
        "weights_gib_per_gpu": max(stage.weights for stage in budget.stages) / _GIB,
        "length": length,
        "count": budget.sequences(length),
    }
