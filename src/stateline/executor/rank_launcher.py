"""Launchers reserve the ranks' devices and start their processes: the interface, and `mp`'s."""

import os
from concurrent.futures import Future
from threading import Thread
from typing import Protocol

import torch

from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError
from stateline.executor.rank_messages import RankResources
from stateline.executor.rank_process import RankProcess
from stateline.worker.startup.device import choose_device

LOOPBACK = "127.0.0.1"


class Launcher(Protocol):
    """Holds a place for each rank, on this machine or in a Ray cluster."""

    resources: list[RankResources]  # by rank
    engine_host: str | None  # where the ranks reach the engine; None if all are on its machine

    def start(self, rank: int, arguments: list[str], environment: dict[str, str]) -> Future[str]:
        """Start a rank's process. The future says how it ended."""

    def release(self) -> None:
        """End every process, and give back what was reserved."""


def sharing_gpu() -> bool:
    """For tests on one card: every rank uses it, and they talk over gloo."""
    return os.environ.get("STATELINE_SHARE_GPU") == "1"


def too_few(config: EngineConfig, what: str, found: str, remedy: str) -> InvalidArgumentError:
    tensor, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    sizes = f"tensor_parallel_size={tensor} and pipeline_parallel_size={stages}"
    if config.data_parallel_size > 1:
        sizes = f"data_parallel_size={config.data_parallel_size}, {sizes}"
    return InvalidArgumentError(
        f"{sizes} need {config.num_devices} {what}, but {found}. Lower them, or {remedy}."
    )


class LocalLauncher:
    """Starts the ranks as child processes, which divide this machine's GPUs and threads."""

    engine_host: str | None = None

    def __init__(self, config: EngineConfig) -> None:
        gpus = choose_gpus(config)
        threads = max(1, torch.get_num_threads() // len(gpus))
        self.resources = [RankResources(LOOPBACK, gpu, threads) for gpu in gpus]
        self._processes: list[RankProcess] = []

    def start(self, rank: int, arguments: list[str], environment: dict[str, str]) -> Future[str]:
        process, ending = RankProcess(), Future[str]()
        process.start(arguments, environment)
        self._processes.append(process)
        Thread(target=lambda: ending.set_result(process.wait()), daemon=True).start()
        return ending

    def release(self) -> None:
        for process in self._processes:  # all at once: freeing a large model takes each a while
            process.kill()
        while self._processes:
            self._processes.pop().end()


def choose_gpus(config: EngineConfig) -> list[int | None]:
    """Return the GPU of each of this replica's ranks.

    It opens none: a CUDA context here would take rank 0's memory.
    """
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if not gpus:
        choose_device(config)  # refuses device="cuda"
        return [None] * ranks
    if sharing_gpu():
        return [0] * ranks
    if gpus < config.num_devices:
        remedy = "use distributed_executor_backend='ray' with more machines"
        raise too_few(config, "GPUs", f"this machine shows {gpus}", remedy)
    first = config.data_parallel_rank * ranks
    return list(range(first, first + ranks))
