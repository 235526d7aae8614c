"""Real workers, with threads for processes, which take seconds to start."""

import weakref
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from threading import Thread
from unittest.mock import patch

from stateline.distributed.join import join
from stateline.executor.base import Executor
from stateline.worker.worker import Worker
from tests.engine.parity import make_llm
from tests.parallel.collectives import join_in_memory


class Threads:
    """A thread for each rank, kept between calls since oneDNN's caches are a thread's own."""

    def __init__(self, count):
        self._queues = [SimpleQueue() for _ in range(count)]
        for queue in self._queues:
            Thread(target=_serve, args=[queue], daemon=True).start()
            weakref.finalize(self, queue.put, None).atexit = False

    def map(self, function, arguments):
        """`function` of each argument at once. A failure doesn't wait for the stranded rest."""
        futures = [Future() for _ in arguments]
        for queue, future, argument in zip(self._queues, futures, arguments, strict=True):
            queue.put(partial(_fulfil, future, function, argument))
        done, _ = wait(futures, 300, FIRST_EXCEPTION)
        for future in done:
            future.result()
        return [future.result(0) for future in futures]


def _serve(queue):
    while call := queue.get():
        call()
        del call  # or it would keep its engine, and so this thread, alive


def _fulfil(future, function, argument):
    try:
        future.set_result(function(argument))
    except BaseException as error:
        future.set_exception(error)


def together(function, arguments):
    return Threads(len(arguments)).map(function, arguments)


def on_ranks(function, tensor=1, stages=1):
    """`function` of each worker's `Ranks`, over real gloo."""
    with TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        ranks = together(
            lambda rank: join(store, "127.0.0.1", rank, tensor, stages, nccl=False),
            range(tensor * stages),
        )
    return together(function, ranks)


class ThreadExecutor(Executor):
    """Stands in for `start_executor`. test_processes.py has real processes and gloo."""

    def __init__(self, config, files):
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        ranks, self._turn = join_in_memory(*sizes)
        self._threads = Threads(len(ranks))
        self.workers = self._in_turns(partial(Worker, config, files), ranks)
        self.worker = first = self.workers[0]
        self.facts, self.layout, self.pages = first.facts, first.layout, first.pages

    def collective_rpc(self, method, args=(), reply_rank=None):
        return self._in_turns(lambda worker: getattr(worker, method)(*args), self.workers)

    def execute_model(self, step):
        self.collective_rpc("execute_model", [step])

    def sample_tokens(self, bitmask):
        """Ranks continue from their own samples, so the last stage's must be the same."""
        futures = self.collective_rpc("sample_tokens", [bitmask])
        first, *others = futures[-self.worker.ranks.tensor.size :]
        assert all(other.result().token_ids == first.result().token_ids for other in others)
        return first

    def _in_turns(self, function, arguments):
        turn = self._turn

        def in_turn(argument):
            with turn:
                return function(argument)

        return self._threads.map(in_turn, arguments)


def split_llm(folder, tensor=2, **arguments):
    """Make an engine whose ranks are threads."""
    with patch("stateline.engine.core.start_executor", ThreadExecutor):
        return make_llm(folder, tensor_parallel_size=tensor, **arguments)
