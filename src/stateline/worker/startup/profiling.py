"""Loads the weights, profiles the memory that a step takes, and gives the rest to the arena."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stateline.errors import NotEnoughMemoryError
from stateline.worker.startup.device import dtype_name, free_bytes
from stateline.worker.startup.placement import place_weights
from stateline.worker.startup.sizing import GRAPH_RESERVE, Limits, fit, readable
from stateline.worker.startup.warm_up import warm_up
from stateline.worker.startup.worker_setup import WorkerSetup


def load_and_size_arena(setup: WorkerSetup) -> tuple[int, Limits]:
    """Load the model. Return the arena's pages and the limits, as the tightest rank allows."""
    page_bytes = setup.layout.page_bytes

    def fit_on_every_rank(room: int) -> tuple[int, Limits]:
        pages = min(setup.ranks.gather(room // page_bytes))
        agreed = room if pages == room // page_bytes else pages * page_bytes
        return fit(setup.config, setup.requested, setup.layout, agreed)

    # Agreeing first makes all ranks refuse together. Then each may still want fewer pages.
    pages, _ = fit_on_every_rank(_load_and_profile(setup))
    return fit_on_every_rank(pages * page_bytes)


@contextmanager
def explaining_out_of_memory(setup: WorkerSetup) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise NotEnoughMemoryError(
            f"{setup.device} ran out of memory while starting: the weights take "
            f"{readable(setup.weight_bytes)}, and a step needs room beside them. Free some "
            "memory, or lower max_num_batched_tokens, max_num_seqs or kv_cache_memory_bytes."
        ) from error


def _load_and_profile(setup: WorkerSetup) -> int:
    """Load the weights, and return the bytes that are left for the arena."""
    config, device, on_gpu = setup.config, setup.device, setup.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
    free = allowance = free_bytes(device)
    if on_gpu and config.kv_cache_memory_bytes is None:
        total = torch.cuda.mem_get_info(device)[1]
        allowance = min(free, int(config.gpu_memory_utilization * total))
    _require_room(setup, allowance, free)

    for model, files in filter(None, [(setup.model, setup.files), setup.draft]):
        dtype, memory, is_draft = (
            setup.dtypes["model"],
            setup.sleep_memory,
            model is not setup.model,
        )
        place_weights(model, files, config, device, dtype, setup.kernels, memory, is_draft)
    if not on_gpu:  # half of what is left, shared out, since all ranks may be on this machine
        host_tiers = int(config.data_parallel_size * config.kv_offloading_size * 2**30)
        left = free - setup.weight_bytes - host_tiers
        return config.kv_cache_memory_bytes or left // 2 // config.num_devices

    torch.cuda.empty_cache()
    warm_up(setup.make_runner(1, setup.requested), setup.requested)
    used = free - free_bytes(device)  # the allocator still holds the profile run's peak
    if not setup.ranks.capturable:  # ranks that share a card see one another's memory go
        used = torch.cuda.memory_reserved(device) + (memory.nbytes if memory else 0)
    torch.cuda.empty_cache()
    return config.kv_cache_memory_bytes or allowance - used - GRAPH_RESERVE


def _require_room(setup: WorkerSetup, allowance: int, free: int) -> None:
    arena_bytes = setup.config.kv_cache_memory_bytes or 0
    if (needed := setup.weight_bytes + arena_bytes) <= allowance:
        return
    dtype, what = dtype_name(setup.dtypes["model"]), "The weights"
    remedies = ["choose a smaller model"]
    if setup.device.type == "cuda":
        remedies.append("split it over more GPUs (`stateline plan` says how)")
    if dtype == "float32":
        remedies.append("pass dtype='bfloat16'")
    if arena_bytes:
        what = "The weights and the arena"
        remedies.append("lower kv_cache_memory_bytes")
    remedies.append("raise gpu_memory_utilization" if needed <= free else "free some memory")
    raise NotEnoughMemoryError(
        f"{what} need {readable(needed)} in {dtype}, but only {readable(allowance)} can be "
        f"used on {setup.device}. You could {', or '.join(reversed(remedies))}."
    )
