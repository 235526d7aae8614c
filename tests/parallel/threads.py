"""Real workers and real gloo, with threads for processes, which take seconds to start."""

from concurrent.futures import FIRST_EXCEPTION, Future, wait
from tempfile import TemporaryDirectory
from threading import Thread
from unittest.mock import patch

from stateline.distributed.join import join
from stateline.executor.base import Executor
from stateline.worker.worker import Worker
from tests.engine.parity import make_llm


def together(function, arguments):
    """`function` of each argument, all at once. A failure doesn't wait for the stranded rest."""

    def run(future, argument):
        try:
            future.set_result(function(argument))
        except BaseException as error:
            future.set_exception(error)

    futures = [Future() for _ in arguments]
    for pair in zip(futures, arguments, strict=True):
        Thread(target=run, args=pair, daemon=True).start()
    done, _ = wait(futures, 300, FIRST_EXCEPTION)
    for future in done:
        future.result()
    return [future.result(0) for future in futures]


def on_ranks(function, tensor=1, stages=1):
    """`function` of each worker's `Ranks`."""
    with TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        ranks = together(
            lambda rank: join(store, "127.0.0.1", rank, tensor, stages, nccl=False),
            range(tensor * stages),
        )
    return together(function, ranks)


class ThreadExecutor(Executor):
    """Stands in for `start_executor`."""

    def __init__(self, config, files):
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        self.workers = on_ranks(lambda ranks: Worker(config, files, ranks), *sizes)
        self.worker = first = self.workers[0]
        self.facts, self.layout, self.pages = first.facts, first.layout, first.pages

    def collective_rpc(self, method, args=(), reply_rank=None):
        return together(lambda worker: getattr(worker, method)(*args), self.workers)

    def execute_model(self, step):
        self.collective_rpc("execute_model", [step])

    def sample_tokens(self, bitmask):
        """Ranks continue from their own samples, so the last stage's must be the same."""
        futures = self.collective_rpc("sample_tokens", [bitmask])
        first, *others = futures[-self.worker.ranks.tensor.size :]
        assert all(other.result().token_ids == first.result().token_ids for other in others)
        return first


def split_llm(folder, tensor=2, **arguments):
    """Make an engine whose ranks are threads."""
    with patch("stateline.engine.core.start_executor", ThreadExecutor):
        return make_llm(folder, tensor_parallel_size=tensor, **arguments)
