"""Real workers and real gloo, with threads for processes, which take seconds to start."""

from concurrent.futures import FIRST_EXCEPTION, Future, wait
from tempfile import TemporaryDirectory
from threading import Thread

from stateline.distributed.join import join
from stateline.worker.worker import Worker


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


class ThreadWorkers:
    """Stands in for `start_workers`."""

    def __init__(self, config, files):
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        self.workers = on_ranks(lambda ranks: Worker(config, files, ranks), *sizes)

    def __getattr__(self, name):
        return getattr(self.workers[0], name)

    def submit(self, plan):
        return self._agreed(together(lambda worker: worker.submit(plan), self.workers))

    def launch(self, plan):
        together(lambda worker: worker.launch(plan), self.workers)

    def sample(self, masks):
        return self._agreed(together(lambda worker: worker.sample(masks), self.workers))

    def _agreed(self, pending):
        """Ranks continue from their own samples, so the last stage's must be the same."""
        sampled = pending[-self.workers[0].ranks.tensor.size :]
        assert all(other.wait().token_ids == sampled[0].wait().token_ids for other in sampled)
        return sampled[0]
