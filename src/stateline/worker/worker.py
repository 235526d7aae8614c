"""Owns a device: loads the model onto it, sizes the arena, and runs the steps."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from stateline.cache.specs import Precision
from stateline.config.engine import DTypeName, EngineConfig
from stateline.distributed import ALONE, Ranks
from stateline.errors import NotEnoughMemoryError
from stateline.kernels import Arena
from stateline.loading.files import ModelFiles
from stateline.models import Model, build_model, shard_model
from stateline.protocol.worker_messages import GrammarBitmask, SchedulerOutput
from stateline.worker.model_runner import ModelRunner
from stateline.worker.pending_output import PendingOutput
from stateline.worker.spec_decode.draft_model import Draft, open_draft
from stateline.worker.startup import device as devices
from stateline.worker.startup.facts import describe, dtype_name
from stateline.worker.startup.placement import (
    choose_format,
    choose_homes,
    place_weights,
    require_host_memory,
    weight_bytes,
)
from stateline.worker.startup.sizing import (
    GRAPH_RESERVE,
    Limits,
    fit,
    readable,
    requested_limits,
    stage_layouts,
)
from stateline.worker.startup.warm_up import warm_up

logger = logging.getLogger("stateline")


class Worker:
    """`facts` describe the whole model, and `model`, `layout` and `weight_bytes` this rank's part.

    All ranks start together, and end up with the same `pages` and limits.
    """

    def __init__(self, config: EngineConfig, files: ModelFiles, ranks: Ranks = ALONE) -> None:
        self.config = config
        self.ranks = ranks
        self.device = devices.choose_device(config)
        whole = build_model(files.config, config.hf_overrides)
        choose_format(whole, config)
        draft = open_draft(config, whole)
        draft_model = draft.model if draft else None
        self.dtypes = self._choose_dtypes(whole)
        self.kernels_name, self.kernels = devices.choose_kernels(config, self.device)
        facts_with = describe(whole, self._weight_bytes(whole, draft), self.dtypes, self.device)
        requested = requested_limits(config, whole, draft_model, self.device.type)

        self.model = shard_model(whole, ranks)
        choose_homes(self.model, config, self.dtypes["model"])
        require_host_memory(self.model, config, self.dtypes["model"], ranks)
        self.draft = draft if ranks.pipeline.is_first else None
        self.layout = stage_layouts(config, self.model, draft_model, self.dtypes)[
            ranks.pipeline.rank
        ]
        self.weight_bytes = self._weight_bytes(self.model, self.draft)
        self.weight_bytes_by_rank = ranks.gather(self.weight_bytes)

        with self._on_device(), self._explaining_out_of_memory():
            self.pages, limits = self._fit(requested, self._load(files, requested))
            self.runner = self._runner(self.pages, limits)
            if self._uses_graphs:
                # The other backends gather a prompt's KV by lists that the host makes.
                self.runner.capture_graphs(limits, config.attention_backend in ("auto", "triton"))
        self.facts = facts_with(
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            max_encoder_inputs=limits.max_encoder_inputs,
            uses_graphs=self._uses_graphs,
        )
        self._report(requested, limits)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Torch's allocator would keep the memory from other programs.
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

    @property
    def _wants_graphs(self) -> bool:
        capturable = self.device.type == "cuda" and self.kernels_name == "triton"
        return capturable and not self.config.enforce_eager

    @property
    def _uses_graphs(self) -> bool:
        return self._wants_graphs and self.ranks.tensor.capturable

    def _choose_dtypes(self, model: Model) -> dict[Precision, torch.dtype]:
        """On a CPU, "auto" widens a model if memory allows, which every rank must find."""
        dtypes = devices.choose_dtypes(self.config, model, self.device)
        itemsize = dtypes["model"].itemsize
        if min(self.ranks.gather(itemsize)) == itemsize:
            return dtypes
        stored: DTypeName = "float16" if model.dtype == torch.float16 else "bfloat16"
        return devices.choose_dtypes(replace(self.config, dtype=stored), model, self.device)

    def _weight_bytes(self, model: Model, draft: Draft | None) -> int:
        models = [model, draft.model] if draft else [model]
        return sum(weight_bytes(model, self.dtypes["model"]) for model in models)

    def _fit(self, requested: Limits, room: int) -> tuple[int, Limits]:
        """The pages and the limits of the tightest rank."""
        page_bytes = self.layout.page_bytes

        def agreed(own: int) -> int:
            pages = min(self.ranks.gather(own // page_bytes))
            return own if pages == own // page_bytes else pages * page_bytes

        # Agreeing first makes all ranks refuse together. Then each may still want fewer pages.
        pages, _ = fit(self.config, requested, self.layout, agreed(room))
        return fit(self.config, requested, self.layout, agreed(pages * page_bytes))

    def _load(self, files: ModelFiles, limits: Limits) -> int:
        """Load the weights, and return the bytes that are left for the arena."""
        config, on_gpu = self.config, self.device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
        free = allowance = devices.free_bytes(self.device)
        if on_gpu and config.kv_cache_memory_bytes is None:
            total = torch.cuda.mem_get_info(self.device)[1]
            allowance = min(free, int(config.gpu_memory_utilization * total))
        self._require(self.weight_bytes + (config.kv_cache_memory_bytes or 0), allowance, free)

        for model, source in filter(None, [(self.model, files), self.draft]):
            place_weights(model, source, config, self.device, self.dtypes["model"], self.kernels)
        if not on_gpu:
            # The ranks may all be on this machine.
            return (
                config.kv_cache_memory_bytes or (free - self.weight_bytes) // 2 // self.ranks.size
            )
        torch.cuda.empty_cache()
        warm_up(self._runner(1, limits), limits)
        # The allocator still holds all that the rehearsal needed.
        used = free - devices.free_bytes(self.device)
        if not self.ranks.capturable:  # ranks that share a card see one another's memory go
            used = torch.cuda.memory_reserved(self.device)
        torch.cuda.empty_cache()
        return config.kv_cache_memory_bytes or allowance - used - GRAPH_RESERVE

    def _require(self, needed: int, allowance: int, free: int) -> None:
        if needed <= allowance:
            return
        dtype, what = dtype_name(self.dtypes["model"]), "The weights"
        remedies = ["choose a smaller model"]
        if self.device.type == "cuda":
            remedies.append("split it over more GPUs (`stateline plan` says how)")
        if dtype == "float32":
            remedies.append("pass dtype='bfloat16'")
        if self.config.kv_cache_memory_bytes:
            what = "The weights and the arena"
            remedies.append("lower kv_cache_memory_bytes")
        remedies.append("raise gpu_memory_utilization" if needed <= free else "free some memory")
        raise NotEnoughMemoryError(
            f"{what} need {readable(needed)} in {dtype}, but only {readable(allowance)} can be "
            f"used on {self.device}. You could {', or '.join(reversed(remedies))}."
        )

    def _runner(self, pages: int, limits: Limits) -> ModelRunner:
        rows, length = limits.max_num_seqs, limits.max_model_len or 0
        arena = Arena(
            self.layout, pages, rows, length, self.dtypes, self.device, limits.max_encoded
        )
        draft = self.draft.model.decoder if self.draft else None
        return ModelRunner(
            self.model.decoder, self.kernels, arena, self.config.speculative_config, draft
        )

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        index = self.device.index if self.device.type == "cuda" else -1  # -1 selects nothing
        with torch.inference_mode(), torch.cuda.device(index):
            yield

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise NotEnoughMemoryError(
                f"{self.device} ran out of memory while starting: the weights take "
                f"{readable(self.weight_bytes)}, and a step needs room beside them. Free some "
                "memory, or lower max_num_batched_tokens, max_num_seqs or kv_cache_memory_bytes."
            ) from error

    def _report(self, requested: Limits, limits: Limits) -> None:
        facts, layout, length = self.facts, self.layout, limits.max_model_len
        dtypes = facts.dtype + (f", {facts.state_dtype} state" if layout.state_pages else "")
        kernels = f"{self.kernels_name} kernels" + (", CUDA graphs" if self._uses_graphs else "")
        if self._wants_graphs and not self._uses_graphs:
            kernels += ", eagerly (a CUDA graph can't hold gloo's collectives)"
        if self.config.attention_backend != "auto":
            kernels += f", {self.config.attention_backend} attention"
        logger.info(f"{facts.architecture} on {facts.device} ({facts.device_name})")
        logger.info(f"Running in {dtypes}, with {kernels}")

        arena = readable(self.pages * layout.page_bytes)
        lazily = ", taken as it is used" if self.device.type == "cpu" else ""
        logger.info(f"Memory: weights {readable(self.weight_bytes)}, arena {arena}{lazily}")
        if self.ranks.size > 1:
            each = ", ".join(map(readable, self.weight_bytes_by_rank))
            logger.info(f"That is the first rank's. Weights by rank: {each}")

        if length != requested.max_model_len:
            logger.warning(
                f"max_model_len is cut from the config's {requested.max_model_len:,} "
                f"to the {length:,} tokens that fit"
            )
        else:
            origin = "as asked" if self.config.max_model_len else "from the config"
            logger.info(f"max_model_len: {length:,}, {origin}" if length else "No length limit")

        if (inputs := limits.max_encoder_inputs) < requested.max_encoder_inputs:
            logger.warning(
                f"Images in a request are cut from {requested.max_encoder_inputs} "
                f"to the {inputs} that fit"
            )

        fitting = f"{self.pages // layout.sequence_pages(length or 0):,} sequences"
        size = f"of {length:,} tokens" if layout.page_tokens else "of any length"
        fewer = limits.max_num_seqs < requested.max_num_seqs
        cut = f" (max_num_seqs is cut from {requested.max_num_seqs:,})" if fewer else ""
        logger.info(f"{fitting} {size} fit; up to {limits.max_num_seqs:,} run at once{cut}")
