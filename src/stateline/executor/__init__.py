"""Runs the engine's steps on workers: one in this process, or one process for each rank."""

from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError
from stateline.executor.base import Executor
from stateline.loading.files import ModelFiles


def start_executor(config: EngineConfig, files: ModelFiles) -> Executor:
    """Start the workers. The imports are late, so that one worker needs no ZeroMQ."""
    backend = config.distributed_executor_backend
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    if backend == "external_launcher":
        from stateline.worker.startup.device import take_launchers_gpu

        take_launchers_gpu(config)
    if ranks == 1 and backend in ("auto", "uni", "external_launcher"):
        from stateline.executor.uniproc import UniProcExecutor

        return UniProcExecutor(config, files)
    if backend == "external_launcher":
        from stateline.executor.external_launcher import ExternalLauncherExecutor

        return ExternalLauncherExecutor(config, files)
    if backend == "uni":
        raise InvalidArgumentError(
            f"distributed_executor_backend='uni' runs one worker, but the parallel sizes ask for "
            f"{ranks}. Use 'mp' on one machine, or 'ray' on several."
        )
    from stateline.executor.multiproc import MultiprocExecutor

    return MultiprocExecutor(config, files)
