"""Divides a GPU's memory as the engine will, with the engine's own code."""

from dataclasses import dataclass, replace
from math import prod

import torch
from torch import nn

from stateline.cache.layout import Layout, kv_token_bytes
from stateline.config.engine import EngineConfig
from stateline.distributed import Group, Ranks
from stateline.errors import InvalidArgumentError, NotEnoughMemoryError
from stateline.kernels.kv_format import PREFILL_SCRATCH_BYTES
from stateline.layers.decoder import Decoder
from stateline.layers.experts import Experts
from stateline.layers.latent_attention import LatentAttention
from stateline.layers.linear import Linear
from stateline.layers.matrix import Matrix, matrices_of
from stateline.loading.configured import build_configured
from stateline.loading.files import ModelFiles
from stateline.models import Model, shard_model
from stateline.quantization.quant_method import Scratch
from stateline.worker.lora.targets import slot_bytes
from stateline.worker.offload import prefetch as offload
from stateline.worker.sampling.sampler import ROWS_AT_ONCE
from stateline.worker.spec_decode.draft_model import open_draft
from stateline.worker.startup import placement, sizing
from stateline.worker.startup.device import choose_dtypes
from stateline.worker.startup.sizing import Limits, readable

_CUDA_CONTEXT = 512 * 2**20  # gone before the engine starts, whatever it is allowed
# Loaded kernels, cuBLAS's workspaces and the allocator's rounding. Fitted to Bamba-9B on an H100.
_LIBRARIES = 512 * 2**20
_LOGIT_COPIES = 6  # alive at once, with log-probabilities and penalties


@dataclass(frozen=True)
class StageBudget:
    """The bytes on each GPU of one pipeline stage. Its tensor-parallel ranks hold as many."""

    weights: int
    offloaded: int  # these are on the host
    staging: int
    adapters: int
    working: int
    layout: Layout
    kv_per_token: int

    @property
    def state(self) -> int:
        return self.layout.tile_pages * self.layout.page_bytes if self.layout.tiles else 0

    @property
    def window(self) -> int:
        """The bytes of one sequence's sliding windows, once they are full."""
        layout = self.layout
        return layout.window_pages * layout.page_bytes if layout.window_offsets else 0

    @property
    def needed(self) -> int:
        """The bytes of all but the arena."""
        return self.weights + self.staging + self.adapters + self.working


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

    @property
    def host_pages(self) -> int:
        return sizing.host_pages(self.config, [stage.layout for stage in self.stages])

    def sequences(self, length: int) -> int:
        return self.pages // self.stages[0].layout.sequence_pages(length)

    def prefixes_on_host(self, length: int) -> int:
        return self.host_pages // self.stages[0].layout.sequence_pages(length)


def whole_model(config: EngineConfig, files: ModelFiles) -> Model:
    model = build_configured(config, files)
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
    tensor_group = Group(0, config.tensor_parallel_size)
    for index in range(config.pipeline_parallel_size):
        ranks = Ranks(tensor_group, Group(index, config.pipeline_parallel_size))
        part = shard_model(whole_model(config, files) if index else whole, ranks)
        placement.choose_homes(part, config, dtype)
        models = [part, draft] if draft and index == 0 else [part]
        working = max(_working_bytes(model.decoder, limits, dtype) for model in models)
        layout = sizing.stage_layouts(config, part, draft, dtypes)[index]
        if config.kv_cache_dtype == "fp8" and layout.kv_offsets:
            working += PREFILL_SCRATCH_BYTES
        stage = StageBudget(
            weights=sum(placement.weight_bytes(model, dtype) for model in models),
            offloaded=offload.offloaded_bytes(part.decoder, dtype),
            staging=prod(offload.staging_shape(part.decoder, dtype)),
            adapters=slot_bytes(part, config.lora, dtype),
            working=working + sizing.GRAPH_RESERVE,
            layout=layout,
            kv_per_token=kv_token_bytes(list(layout.kv_offsets), sizing.itemsizes_of(dtypes)),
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


def _working_bytes(decoder: Decoder, limits: Limits, dtype: torch.dtype) -> int:
    """Estimate what the profile run measures: the memory beside the weights and the arena."""
    # The allocator keeps what one kind of block has used, and another kind seldom fits in it.
    kinds = sorted({_token_bytes(block, dtype) for block in decoder.blocks})
    forward = limits.most_tokens * sum(kinds[-2:])
    if decoder.encoder and limits.max_encoder_inputs:
        linears = [layer for layer in decoder.encoder.modules() if isinstance(layer, Linear)]
        widest = max((_token_bytes(layer, dtype) for layer in linears), default=0)
        forward = max(forward, limits.encoder_length * 4 * widest)

    logit_row = decoder.vocab_size * torch.float32.itemsize
    sampling = _LOGIT_COPIES * min(limits.max_num_seqs, ROWS_AT_ONCE) * logit_row
    penalty_counts = limits.max_num_seqs * logit_row
    scratch = max((_scratch(matrix, dtype).fixed for matrix in matrices_of(decoder)), default=0)
    return _LIBRARIES + max(forward, sampling) + scratch + penalty_counts


def _token_bytes(block: nn.Module, dtype: torch.dtype) -> int:
    """Count the inputs and outputs of a block's GEMMs, which are most of what it allocates."""
    total = 0
    for layer in block.modules():
        if isinstance(layer, Linear):
            outputs, inputs = layer.weight.shape
            total += (outputs + inputs) * dtype.itemsize
            total += _scratch(layer.weight, dtype).per_token
        elif isinstance(layer, LatentAttention):  # each head queries the latents, and mixes them
            total += 2 * layer.config.heads * layer.config.latent_size * dtype.itemsize
        elif isinstance(layer, Experts):
            chosen_experts, hidden_size = layer.config.routing.chosen, layer.config.width
            values = chosen_experts * (layer.down.shape[-1] + hidden_size) + hidden_size
            total += values * dtype.itemsize
            total += chosen_experts * sum(
                _scratch(m, dtype).per_token for m in (layer.up, layer.down)
            )
    return total


def _scratch(matrix: Matrix, dtype: torch.dtype) -> Scratch:
    return matrix.method.scratch(matrix.data_shape, dtype)
