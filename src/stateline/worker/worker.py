"""One rank of the engine: a device, its part of the model, and the runner that steps it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from stateline.cache.transfers import PageTransfer
from stateline.config import checks
from stateline.config.engine import EngineConfig
from stateline.config.rollouts import MemoryTag
from stateline.console import logger
from stateline.distributed import ALONE, Ranks
from stateline.errors import InvalidArgumentError
from stateline.loading.configured import lacks_tower
from stateline.loading.files import ModelFiles
from stateline.loading.updater import NamedTensors, WeightUpdater
from stateline.protocol.worker_messages import (
    GrammarBitmask,
    ModelFacts,
    SchedulerOutput,
    WorkerStatus,
)
from stateline.worker import extension
from stateline.worker.model_runner import ModelRunner
from stateline.worker.offload.host_pages import HostPages
from stateline.worker.pending_output import PendingOutput
from stateline.worker.sleep.sleep_memory import SleepMemory
from stateline.worker.startup.profiling import explaining_out_of_memory, load_and_size_arena
from stateline.worker.startup.sizing import Limits, readable
from stateline.worker.startup.worker_setup import WorkerSetup


class Worker:
    """Starts a `ModelRunner` on one device, and passes the executor's calls to it.

    `facts` describe the whole model, and `model` and `layout` this rank's part. All ranks start
    together, and end up with the same `pages` and limits.
    """

    def __init__(self, config: EngineConfig, files: ModelFiles, ranks: Ranks = ALONE) -> None:
        name = config.worker_extension_cls
        self._extension = extension.import_extension(name) if name else None
        setup = WorkerSetup(config, files, ranks)
        if lacks_tower(setup.model, files, config.load_format):
            setup = WorkerSetup(config, files, ranks, has_tower=False)
        self.setup, self.ranks, self.device = setup, ranks, setup.device
        self.model, self.layout = setup.model, setup.layout
        with self._on_device(), explaining_out_of_memory(setup):
            self.host_pages: HostPages | None = None
            if setup.host_pages:  # before the arena is sized: pinning takes some device memory
                self.host_pages = HostPages(setup.host_pages, self.layout.page_bytes, self.device)
            self.pages, limits = load_and_size_arena(setup)
            self.runner = self._make_runner(limits)
            if setup.uses_graphs:
                # The other backends gather a prompt's KV by lists that the host makes.
                self.runner.capture_graphs(limits, config.attention_backend in ("auto", "triton"))
        self.facts = setup.facts(limits, self.pages)
        self.updater = WeightUpdater(self.model, files, config, setup.kernels)
        self._epoch_before_call = self.updater.epoch
        # Trainers reach `model_runner.model.load_weights`, and their extensions read `rank`.
        self.model_runner = SimpleNamespace(model=self.updater)
        self.rank = ranks.pipeline.rank * ranks.tensor.size + ranks.tensor.rank
        if self._extension:
            extension.extend(self, self._extension)
        _log_startup(setup, self.facts, self.pages)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Return the GPU's memory, which torch's allocator would keep from other programs."""
        self.__dict__.clear()
        if not exiting() and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        with self._on_device():
            self.updater.finish()
            if self.host_pages:
                self.host_pages.start(scheduler_output.transfers, self.runner.arena.bytes)
                self.host_pages.wait_for(scheduler_output.awaited_transfer)
            self.runner.execute_model(scheduler_output)

    def start_transfers(self, transfers: list[PageTransfer]) -> None:
        assert self.host_pages
        with self._on_device():
            self.host_pages.start(transfers, self.runner.arena.bytes)

    def draft_token_ids(self) -> dict[int, list[int]]:
        with self._on_device():
            return self.runner.draft_token_ids()

    def sample_tokens(self, bitmask: GrammarBitmask | None) -> PendingOutput:
        with self._on_device():
            output = self.runner.sample_tokens(bitmask)
        if self.host_pages:
            output.transfers = list(self.host_pages.events)
        return output

    def status(self) -> WorkerStatus:
        memory, updater = self.setup.sleep_memory, self.updater
        tags = memory.sleeping_tags if memory else []
        was_updated = updater.epoch != self._epoch_before_call
        return WorkerStatus(updater.epoch, tags, updater.describe_missing(), was_updated)

    def note_missed_update(self) -> None:
        """A failed call has changed some worker's weights. If not this one's, they are stale."""
        if not self.status().was_updated:
            self.updater.require_rest()

    def sleep(self, level: int) -> None:
        with self._changing_sleep() as memory:
            self.updater.finish()
            if level == 2:
                self.updater.discard()
            memory.sleep(level)

    def wake_up(self, tags: list[MemoryTag]) -> None:
        with self._changing_sleep() as memory:
            memory.wake_up(tags)

    def reload_weights(
        self,
        weights_iterator: NamedTensors | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """Replace the weights by these tensors, or a folder's, or else the latest folder's."""
        if not is_checkpoint_format:
            raise InvalidArgumentError(
                "is_checkpoint_format=False isn't supported: send tensors as a checkpoint has them."
            )
        if weights_iterator is None:
            self.updater.reload_folder(weights_path)
        elif weights_path is None:
            self.updater.reload_tensors(weights_iterator)
        else:
            raise InvalidArgumentError("Give weights_iterator or weights_path, but not both.")

    def call_for_user(
        self, method: str | Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Serve `LLM.collective_rpc`. A name may come over HTTP, so it must be a listed one."""
        self._epoch_before_call = self.updater.epoch
        if callable(method):
            function = partial(method, self)
        else:
            listed = ["reload_weights", *extension.public_methods(self._extension)]
            function = getattr(self, checks.one_of("method", method, listed))
            extension.check_signature(function, args, kwargs)
        with self._selecting_device(), self.updater.noting_failure():
            return function(*args, **kwargs)

    def _make_runner(self, limits: Limits) -> ModelRunner:
        if not (memory := self.setup.sleep_memory):
            return self.setup.make_runner(self.pages, limits)
        arena_bytes = memory.allocate(self.pages * self.layout.page_bytes, "kv_cache")
        runner = self.setup.make_runner(self.pages, limits, arena_bytes)
        memory.adopt([runner.sampler.penalties.seen], "kv_cache")
        return runner

    @contextmanager
    def _changing_sleep(self) -> Iterator[SleepMemory]:
        memory = self.setup.sleep_memory
        assert memory
        try:
            with self._on_device():
                yield memory
        finally:
            self.updater.is_asleep = "weights" in memory.sleeping_tags

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.inference_mode(), self._selecting_device():
            yield

    def _selecting_device(self) -> AbstractContextManager[Any]:
        index = self.device.index if self.device.type == "cuda" else -1  # -1 selects nothing
        return torch.cuda.device(index)


def _log_startup(setup: WorkerSetup, facts: ModelFacts, pages: int) -> None:
    """Tell the user what start-up chose, and which of their limits it had to cut."""
    config, layout, requested = setup.config, setup.layout, setup.requested
    dtypes = facts.dtype + (f", {facts.state_dtype} state" if facts.state_bytes else "")
    if facts.kv_cache_dtype != "auto" and (layout.page_tokens or layout.cross_page_tokens):
        dtypes += f", {facts.kv_cache_dtype} KV"
    kernels = f"{setup.kernels.name} kernels" + (", CUDA graphs" if setup.uses_graphs else "")
    if setup.wants_graphs and not setup.uses_graphs:
        kernels += ", eagerly (a CUDA graph can't hold gloo's collectives)"
    if config.attention_backend != "auto":
        kernels += f", {config.attention_backend} attention"
    if config.batch_invariant:
        kernels += ", batch-invariant"
    logger.info(f"{facts.architecture} on {facts.device} ({facts.device_name})")
    logger.info(f"Running in {dtypes}, with {kernels}")
    if facts.text_only_because:
        logger.info(f"It takes no images, since {facts.text_only_because}")

    arena = readable(pages * layout.page_bytes)
    lazily = ", taken as it is used" if setup.device.type == "cpu" else ""
    logger.info(f"Memory: weights {readable(setup.weight_bytes)}, arena {arena}{lazily}")
    if setup.host_pages:
        logger.info(f"Prefix cache on the host: {readable(setup.host_pages * layout.page_bytes)}")
    if setup.ranks.size > 1:
        each = ", ".join(map(readable, setup.weight_bytes_by_rank))
        logger.info(f"That is the first rank's. Weights by rank: {each}")

    if (length := facts.max_model_len) != requested.max_model_len:
        logger.warning(
            f"max_model_len is cut from the config's {requested.max_model_len:,} "
            f"to the {length:,} tokens that fit"
        )
    else:
        origin = "as asked" if config.max_model_len else "from the config"
        logger.info(f"max_model_len: {length:,}, {origin}" if length else "No length limit")

    if (inputs := facts.max_encoder_inputs) < requested.max_encoder_inputs:
        logger.warning(
            f"Images in a request are cut from {requested.max_encoder_inputs} "
            f"to the {inputs} that fit"
        )

    fitting = f"{pages // layout.sequence_pages(length or 0):,} sequences"
    size = f"of {length:,} tokens" if layout.grows else "of any length"
    fewer = facts.max_num_seqs < requested.max_num_seqs
    cut = f" (max_num_seqs is cut from {requested.max_num_seqs:,})" if fewer else ""
    logger.info(f"{fitting} {size} fit; up to {facts.max_num_seqs:,} run at once{cut}")
