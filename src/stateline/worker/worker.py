"""One rank of the engine: a device, its part of the model, and the runner that steps it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from stateline.config.engine import EngineConfig
from stateline.distributed import ALONE, Ranks
from stateline.loading.files import ModelFiles
from stateline.protocol.worker_messages import GrammarBitmask, SchedulerOutput
from stateline.worker.pending_output import PendingOutput
from stateline.worker.startup.profiling import explaining_out_of_memory, load_and_size_arena
from stateline.worker.startup.startup_log import log_startup
from stateline.worker.startup.worker_setup import WorkerSetup


class Worker:
    """Starts a `ModelRunner` on one device, and passes the executor's calls to it.

    `facts` describe the whole model, and `model` and `layout` this rank's part. All ranks start
    together, and end up with the same `pages` and limits.
    """

    def __init__(self, config: EngineConfig, files: ModelFiles, ranks: Ranks = ALONE) -> None:
        self.setup = setup = WorkerSetup(config, files, ranks)
        self.ranks, self.device = ranks, setup.device
        self.model, self.layout = setup.model, setup.layout
        with self._on_device(), explaining_out_of_memory(setup):
            self.pages, limits = load_and_size_arena(setup)
            self.runner = setup.make_runner(self.pages, limits)
            if setup.uses_graphs:
                # The other backends gather a prompt's KV by lists that the host makes.
                self.runner.capture_graphs(limits, config.attention_backend in ("auto", "triton"))
        self.facts = setup.facts(limits)
        log_startup(setup, self.facts, self.pages)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Return the GPU's memory, which torch's allocator would keep from other programs."""
        self.__dict__.clear()
        if not exiting() and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def execute_model(self, step: SchedulerOutput) -> None:
        with self._on_device():
            self.runner.execute_model(step)

    def draft_token_ids(self) -> dict[int, list[int]]:
        with self._on_device():
            return self.runner.draft_token_ids()

    def sample_tokens(self, bitmask: GrammarBitmask | None) -> PendingOutput:
        with self._on_device():
            return self.runner.sample_tokens(bitmask)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        index = self.device.index if self.device.type == "cuda" else -1  # -1 selects nothing
        with torch.inference_mode(), torch.cuda.device(index):
            yield
