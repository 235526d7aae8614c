"""One worker, in the engine's own process."""

from collections.abc import Sequence
from typing import Any

from stateline.config.engine import EngineConfig
from stateline.distributed import ALONE, Ranks
from stateline.executor.base import Executor, OutputFuture
from stateline.loading.files import ModelFiles
from stateline.protocol.worker_messages import GrammarBitmask, SchedulerOutput
from stateline.worker.worker import Worker


class UniProcExecutor(Executor):
    """Calls its worker directly."""

    def __init__(self, config: EngineConfig, files: ModelFiles, ranks: Ranks = ALONE) -> None:
        self.worker = worker = Worker(config, files, ranks)
        self.facts, self.layout, self.pages = worker.facts, worker.layout, worker.pages

    @property
    def driver_worker(self) -> Worker:
        return self.worker

    def execute_model(self, step: SchedulerOutput) -> None:
        self.worker.execute_model(step)

    def sample_tokens(self, bitmask: GrammarBitmask | None) -> OutputFuture:
        return self.worker.sample_tokens(bitmask)

    def collective_rpc(
        self, method: str, args: Sequence[object] = (), reply_rank: int | None = None
    ) -> list[Any]:
        return [getattr(self.worker, method)(*args)]
