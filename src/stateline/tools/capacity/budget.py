"""Divides a GPU's memory as the engine will, with the engine's own code."""

from dataclasses import dataclass, replace
from math import prod

import torch

from stateline.cache.layout import Layout
from stateline.config.engine import EngineConfig
from stateline.distributed import Group, Ranks
from stateline.errors import InvalidArgumentError, NotEnoughMemoryError
from stateline.loading.files import ModelFiles
from stateline.models import Model, build_model, shard_model
from stateline.tools.capacity.working_memory import working_bytes
from stateline.worker.offload import prefetch as offload
from stateline.worker.spec_decode.draft_model import open_draft
from stateline.worker.startup import placement, sizing
from stateline.worker.startup.device import choose_dtypes
from stateline.worker.startup.sizing import Limits, readable

_CUDA_CONTEXT = 512 * 2**20  # gone before the engine starts, whatever it is allowed


@dataclass(frozen=True)
class StageBudget:
    """The bytes on each GPU of one pipeline stage. Its tensor-parallel ranks hold as many."""

    weights: int
    offloaded: int  # these are on the host
    staging: int
    working: int
    layout: Layout
    itemsize: int

    @property
    def state(self) -> int:
        return self.layout.state_pages * self.layout.page_bytes if self.layout.tiles else 0

    @property
    def kv_per_token(self) -> int:
        return self.itemsize * sum(2 * kv.heads * kv.head_size for kv in self.layout.kv_offsets)

    @property
    def needed(self) -> int:
        """The bytes of all but the arena."""
        return self.weights + self.staging + self.working


@dataclass(frozen=True)
class Budget:
    """How one set-up would divide its GPUs' memory, or why it would not start."""

    config: EngineConfig
    architecture: str
    dtype: torch.dtype
    allowance: int
    stages: list[StageBudget]
    limits: Limits  # as requested if the model doesn't fit, and else cut to what does
    wanted_length: int | None  # `max_model_len` before any cut
    pages: int = 0
    problem: str | None = None  # why the engine would not start

    def sequences(self, length: int) -> int:
        return self.pages // self.stages[0].layout.sequence_pages(length)


def whole_model(config: EngineConfig, files: ModelFiles) -> Model:
    model = build_model(files.config, config.hf_overrides)
    placement.choose_format(model, config)
    return model


def make_budget(config: EngineConfig, files: ModelFiles, gpu_bytes: int) -> Budget:
    if config.device == "cpu":
        raise InvalidArgumentError("A plan is for GPUs. Leave device at 'auto'.")
    whole = whole_model(config, files)
    draft = found.model if (found := open_draft(config, whole)) else None
    dtypes = choose_dtypes(config, whole, torch.device("cuda"))
    dtype, limits = dtypes["model"], sizing.requested_limits(config, whole, draft, "cuda")

    stages = []
    for index in range(config.pipeline_parallel_size):
        ranks = Ranks(
            Group(0, config.tensor_parallel_size), Group(index, config.pipeline_parallel_size)
        )
        part = shard_model(whole_model(config, files) if index else whole, ranks)
        placement.choose_homes(part, config, dtype)
        models = [part, draft] if draft and index == 0 else [part]
        working = max(working_bytes(model.decoder, limits, dtype) for model in models)
        stage = StageBudget(
            weights=sum(placement.weight_bytes(model, dtype) for model in models),
            offloaded=offload.offloaded_bytes(part.decoder, dtype),
            staging=prod(offload.staging_shape(part.decoder, dtype)),
            working=working + sizing.GRAPH_RESERVE,
            layout=sizing.stage_layouts(config, part, draft, dtypes)[index],
            itemsize=dtype.itemsize,
        )
        stages.append(stage)

    allowance = max(gpu_bytes - _CUDA_CONTEXT, 0)
    if config.kv_cache_memory_bytes is None:
        allowance = min(allowance, int(config.gpu_memory_utilization * gpu_bytes))
    budget = Budget(
        config, whole.architecture, dtype, allowance, stages, limits, limits.max_model_len
    )
    try:
        return _with_arena(budget)
    except NotEnoughMemoryError as error:
        return replace(budget, problem=str(error))


def _with_arena(budget: Budget) -> Budget:
    config, asked = budget.config, budget.config.kv_cache_memory_bytes
    needed = max(stage.needed for stage in budget.stages) + (asked or 0)
    if needed > budget.allowance:
        what = "The weights, the arena and a step" if asked else "The weights and a step"
        raise NotEnoughMemoryError(
            f"{what} need {readable(needed)} on a GPU, but only {readable(budget.allowance)} "
            "can be used."
        )
    # All stages have as many pages as the tightest, of their own sizes.
    rooms = [(stage.layout, asked or budget.allowance - stage.needed) for stage in budget.stages]
    fits = [sizing.fit(config, budget.limits, layout, room) for layout, room in rooms]
    pages, limits = min(fits, key=lambda fit: fit[0])
    return replace(budget, pages=pages, limits=limits)
