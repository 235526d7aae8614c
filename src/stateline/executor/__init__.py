"""Starts a model's workers: one in this process, or several in processes of their own."""

from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError
from stateline.executor.interface import Pending, Workers
from stateline.loading.files import ModelFiles

__all__ = ["Pending", "Workers", "start_workers"]


def start_workers(config: EngineConfig, files: ModelFiles) -> Workers:
    """Each way imports only what it needs: one worker no sockets, and Ray's actors no torch."""
    backend = config.distributed_executor_backend
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    if ranks == 1 and backend in ("auto", "uni"):
        from stateline.worker.worker import Worker

        return Worker(config, files)
    if backend == "uni":
        raise InvalidArgumentError(
            f"distributed_executor_backend='uni' runs one worker, but the parallel sizes ask for "
            f"{ranks}. Use 'mp' on one machine, or 'ray' on several."
        )
    from stateline.executor.multiproc import MultiprocExecutor

    return MultiprocExecutor(config, files)
