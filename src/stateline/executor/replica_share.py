"""A replica's share of this machine, whose GPUs and threads it divides with the other replicas."""

import os
from dataclasses import replace

import torch

from stateline.config.engine import EngineConfig
from stateline.console import logger
from stateline.executor.rank_launcher import choose_gpus


def take_share(config: EngineConfig) -> EngineConfig:
    """Confine this process to its replica's share. Call it before the workers start."""
    torch.set_num_threads(max(1, torch.get_num_threads() // config.data_parallel_size))
    if config.distributed_executor_backend == "ray":
        if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
            return config  # the cluster gives each replica a placement group
        # Each replica would start a Ray of its own, and all would take the same GPUs.
        logger.info("RAY_ADDRESS names no cluster, so the replicas run here, without Ray")
        config = replace(config, distributed_executor_backend="auto")
    first, *others = choose_gpus(config)
    if first is not None and not others and config.distributed_executor_backend != "mp":
        torch.cuda.set_device(first)  # its one worker is in this process
    return config
