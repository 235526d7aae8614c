"""The host's free memory. This needs no torch, so the frontend can ask too."""

from pathlib import Path

import psutil

from stateline.config.engine import EngineConfig
from stateline.errors import NotEnoughMemoryError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_host_bytes() -> int:
    available = psutil.virtual_memory().available  # the whole machine's, even in a container
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()) != "max":
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def require_room_for_host_tiers(config: EngineConfig) -> None:
    """Check that all replicas' host tiers fit. They start at once, and each checks only its own."""
    replicas, size = config.data_parallel_size, config.kv_offloading_size
    if replicas == 1 or config.distributed_executor_backend == "ray":  # Ray's may be elsewhere
        return
    if replicas * size > (free := free_host_bytes() / 2**30):
        raise NotEnoughMemoryError(
            f"kv_offloading_size is for each of the {replicas} replicas, so it puts "
            f"{replicas * size:g} GiB on the host, which has only {free:,.2f} GiB free. Lower it, "
            "or free some of the host's memory."
        )
