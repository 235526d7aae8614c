"""A mixture of experts as two grouped GEMMs, with no shape that depends on the data."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.cuda.grouped_gemm import (
    GroupedVariant,
    Pipeline,
    RowOrder,
    hopper_grouped_gemm,
    suits_hopper_gemm,
)
from stateline.kernels.cuda.mma_gemv import experts_by_mma_gemvs, suits_mma_gemv
from stateline.kernels.cuda.small_batch_gemm import small_batch_experts, suits_small_batch_gemm
from stateline.kernels.interface.basic import Activation
from stateline.kernels.interface.experts import (
    AddAndNorm,
    ExpertWeights,
    PendingSharedExpert,
    QuantizedExperts,
    Routing,
    SharedExpert,
    SharedMatrices,
    wait_for_shared,
)
from stateline.kernels.lora_batch import LoRA
from stateline.kernels.triton.common import (
    Tiling,
    activation_of,
    ceil_div,
    dot,
    dot_width,
    is_hopper,
    power_of_two,
)
from stateline.kernels.triton.dense import activate
from stateline.kernels.triton.experts_gemv import run_as_gemvs
from stateline.kernels.triton.experts_routing import (
    ELSEWHERE,
    TILE_FIELDS,
    TILE_GROUP,
    Choices,
    route,
)
from stateline.kernels.triton.experts_sum import sum_choices
from stateline.kernels.triton.lora import add_grouped_lora
from stateline.kernels.triton.pdl import let_next_start, start_prefetch, wait_for_inputs, with_pdl

# While few tokens share an expert, the work is to stream its weights, in many small programs.
UNSORTED = Tiling(16, 32, 512, 4, 4)
FEW = Tiling(16, 64, 256, 4, 4)
SOME = Tiling(64, 128, 128, 4, 4)
MANY = Tiling(128, 128, 128, 8, 3)
PIPELINES = {
    FEW: Pipeline(32, 10, streams=True),
    SOME: Pipeline(96, 7, streams=True),
    MANY: Pipeline(192, 5, streams=False),
}
CROWDED = PIPELINES[MANY]._replace(cluster=2)  # for experts whose tokens take three tiles or more
_CHOICES_TO_PREFETCH = 2  # to an expert
_LARGEST_TO_PREFETCH = 6 * 2**20  # bytes of one expert's first matrix
_PREFETCHED_BYTES = 12 * 2**20  # on an H100, twice as many gain no more


class ExpertsPlan(NamedTuple):
    """The kernels that multiply, and so the order of every sum."""

    tiling: Tiling  # of the portable grouped GEMM, which also serves quantized formats and adapters
    pipeline: Pipeline | None = None  # if Hopper's grouped GEMM takes the plain matrices
    as_gemvs: bool = False
    as_mma_gemvs: bool = False  # which give the bits of Hopper's grouped GEMM
    as_small_batch: bool = False


def run_experts(
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    shared: SharedExpert | None,
    invariant: bool = False,
) -> Tensor:
    plan = plan_experts(x, routing, logits.shape[1], weights, invariant)
    return run_plan(plan, x, logits, routing, weights, shared)


def add_experts_and_norm(
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    shared: PendingSharedExpert | SharedMatrices,
    then: AddAndNorm,
    invariant: bool = False,
) -> Tensor:
    plan = plan_experts(x, routing, logits.shape[1], weights, invariant)._replace(as_gemvs=False)
    return run_plan(plan, x, logits, routing, weights, shared, then)


def takes_shared_matrices(x: Tensor, weights: ExpertWeights, shared: SharedMatrices) -> bool:
    return _is_small_batch(x, weights, shared.up, shared.down)


def prefetch_experts(tokens: int, routing: Routing, weights: ExpertWeights) -> None:
    """The grouped GEMM takes the experts in order, and a large batch chooses most of them.

    On an H100, Qwen3.5-35B-A3B gains 0.8% at batch 64 and at 256. Nemotron-3-Nano, whose experts
    are larger, would lose 0.3%: its shared one already keeps the memory busy.
    """
    up, choices = weights.up, power_of_two(tokens) * routing.chosen
    is_wanted = is_hopper() and choices >= _CHOICES_TO_PREFETCH * len(weights.held)
    if is_wanted and isinstance(up, Tensor) and up[0].nbytes <= _LARGEST_TO_PREFETCH:
        start_prefetch(up, _PREFETCHED_BYTES)


def plan_experts(
    x: Tensor, routing: Routing, count: int, weights: ExpertWeights, invariant: bool = False
) -> ExpertsPlan:
    """Choose the kernels for `count` experts. If `invariant`, no batch changes a token's result."""
    tiling = _choose_tiling(len(x), routing.chosen, count, x.itemsize)
    on_hopper = x.is_cuda and is_hopper() and suits_hopper_gemm(x, weights)
    if not invariant:
        if len(x) == 1 and weights.suit_gemvs(routing):
            return ExpertsPlan(tiling, as_gemvs=True)
        if _is_small_batch(x, weights):
            return ExpertsPlan(tiling, as_small_batch=True)
    # Every tiling sums a plain matrix in one order, but a quantized one's kernel varies with it.
    elif not (isinstance(weights.up, Tensor) and isinstance(weights.down, Tensor)):
        tiling = FEW if x.itemsize == 4 else SOME
    elif on_hopper and tiling is UNSORTED:  # Triton's activations round otherwise than CUDA's
        if weights.is_plain and suits_mma_gemv(x, weights.up, weights.down):
            return ExpertsPlan(tiling, as_mma_gemvs=True)
        tiling = FEW
    is_crowded = power_of_two(len(x)) * routing.chosen / count > 2 * CROWDED.tokens
    if on_hopper and is_crowded and weights.is_plain:  # other kernels can't take its sorted rows
        return ExpertsPlan(tiling, CROWDED)
    return ExpertsPlan(tiling, PIPELINES.get(tiling) if on_hopper else None)


def run_plan(
    plan: ExpertsPlan,
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    shared: PendingSharedExpert | SharedMatrices,
    then: AddAndNorm | None = None,
) -> Tensor:
    matrices, pending = (shared, None) if isinstance(shared, SharedMatrices) else (None, shared)
    assert plan.as_small_batch or not matrices
    if plan.as_gemvs:
        return run_as_gemvs(x, logits, routing, weights, wait_for_shared(pending))
    sorts = plan.tiling is not UNSORTED and not plan.as_small_batch
    choices = route(logits, routing, weights.choice_bias, sorts, weights.held)
    if len(x) == 1:  # a kernel that joins two streams has no PDL, and the sum needs that most
        pending = wait_for_shared(pending)
    if plan.as_small_batch:
        outputs, computed = small_batch_experts(x, choices.experts, weights, matrices)
        pending = computed or pending
    else:
        outputs = _run_choices(plan, x, choices, weights)
    experts = choices.experts if len(weights.held) < logits.shape[1] else None
    return sum_choices(outputs, choices.shares, experts, wait_for_shared(pending), x, then)


def _is_small_batch(x: Tensor, weights: ExpertWeights, *more: Tensor) -> bool:
    up, down = weights.up, weights.down
    if not (weights.is_plain and isinstance(up, Tensor) and isinstance(down, Tensor)):
        return False
    return suits_small_batch_gemm(x, up, down, *more)


def _run_choices(plan: ExpertsPlan, x: Tensor, choices: Choices, weights: ExpertWeights) -> Tensor:
    """[choice, width]: each token's output from each of its experts."""
    if plan.as_mma_gemvs:
        return experts_by_mma_gemvs(x, choices.experts, weights)
    if not (plan.pipeline and weights.is_plain):
        choices = choices.tiled(plan.tiling.tokens)
    gemm = partial(GroupedGemm, choices, plan.tiling, dtype=x.dtype, pipeline=plan.pipeline)
    up = gemm(choices.experts.shape[1], activation=weights.activation, gated=weights.gated)
    down = gemm(1)
    if plan.pipeline == CROWDED:
        up, down = up._replace(order="writes_sorted"), down._replace(order="reads_sorted")
    hidden = up.multiply(x, weights.up, weights.up_lora)
    return down.multiply(hidden, weights.down, weights.down_lora)


def _choose_tiling(tokens: int, chosen: int, experts: int, itemsize: int) -> Tiling:
    tokens_to_an_expert = power_of_two(tokens) * chosen / experts
    if tokens == 1 or tokens_to_an_expert <= 1 / 8:
        return UNSORTED
    # Float32 dots don't run on tensor cores, and a larger tile would overflow the registers.
    if tokens_to_an_expert <= 12 or itemsize == 4:
        return FEW
    return SOME if tokens_to_an_expert <= 64 else MANY


class GroupedGemm(NamedTuple):
    """Multiplies each choice's row of the input by its expert's matrix, into [choice, output].

    The row of a choice whose expert is on another rank is left unwritten.
    """

    choices: Choices
    tiling: Tiling
    choices_to_a_row: int
    dtype: torch.dtype
    activation: Activation | None = None
    gated: bool = False
    pipeline: Pipeline | None = None
    order: RowOrder = "by_choice"  # only a `pipeline` takes another

    @property
    def is_compute_bound(self) -> bool:
        return self.tiling in (SOME, MANY)

    def multiply(
        self, x: Tensor, matrices: Tensor | QuantizedExperts, lora: LoRA | None = None
    ) -> Tensor:
        if lora:  # it must be added before the activation, which then can't be fused
            y = self._replace(activation=None, gated=False).multiply(x, matrices)
            add_grouped_lora(y, x, lora, self.choices, self.tiling.tokens, self.choices_to_a_row)
            gate, up = y.chunk(2, dim=1) if self.gated else (y, None)
            return activate(gate, self.activation, up) if self.activation else y
        if isinstance(matrices, QuantizedExperts):
            return matrices.grouped_gemm(x, self)
        if self.pipeline:
            _, rows, depth = matrices.shape
            variant = GroupedVariant(
                self.pipeline, x.dtype, depth, rows // (1 + self.gated), self.choices_to_a_row,
                self.activation, self.gated, self.order,
            )  # fmt: skip
            return hopper_grouped_gemm(x, matrices, self.choices, variant)
        step = min(self.tiling.depth_bytes // x.itemsize, dot_width(matrices.shape[2]))
        return self.launch(x, matrices, step)

    def launch(
        self,
        x: Tensor,
        matrices: Tensor,
        step: int,
        scaled_tile: triton.JITFunction | None = None,
        x_scales: Tensor | None = None,
        scales: Tensor | None = None,
        group_size: int | None = None,
    ) -> Tensor:
        """A format with `scales` may use this kernel too, with its own GEMM of one tile."""
        choices, tiling = self.choices, self.tiling
        (tokens, chosen), (_, columns, depth) = choices.experts.shape, matrices.shape
        out = x.new_empty(tokens * chosen, columns // (1 + self.gated), dtype=self.dtype)
        tiles, group = len(out), chosen
        if choices.tiles is not None:
            tiles, group = len(choices.tiles), TILE_GROUP
        pdl = with_pdl() if tokens > 1 else {}  # with one token, a model was 2% slower for it
        # A group of tiles sweeps the columns together, so both operands are mostly in the cache.
        _grouped_gemm[(group, ceil_div(columns, tiling.columns), tiles // group)](
            x, x_scales, matrices, scales, out,
            choices.experts, choices.members, choices.tiles, tokens,
            x.stride(0), self.choices_to_a_row, out.shape[1], depth, group_size,
            self.activation, self.gated, tiling.tokens, tiling.columns, step, scaled_tile,
            num_warps=tiling.warps, num_stages=tiling.stages, **pdl,
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(
    x: tensor, x_scales: tensor, matrices: tensor, scales: tensor, out: tensor,
    experts: tensor, members: tensor, tiles: tensor, tokens: tensor,
    X_STRIDE: constexpr, CHOICES_TO_A_ROW: constexpr,
    OUTPUTS: constexpr, DEPTH: constexpr, BLOCK: constexpr, ACTIVATION: constexpr, GATED: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, STEP: constexpr, SCALED_TILE: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    wait_for_inputs()
    tile, row = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, ROWS)
    if tiles is None:
        expert, live = tl.load(experts + tile).to(tl.int64), row == 0
        if expert == ELSEWHERE:
            return
        choice = tl.full((ROWS,), tile, tl.int32)
    else:
        fields = tiles + tile * TILE_FIELDS
        expert, first, size = tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2)
        if size == 0:
            return
        live = row < size
        choice = tl.load(members + expert * tokens + first + row, live, 0)

    # A gate's column lies beside its partner's, which puts the two sums in one thread.
    PARTS: constexpr = 2 if GATED else 1
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    matrix_row = (expert * PARTS + column % PARTS) * OUTPUTS + column // PARTS
    x_row, real = (choice // CHOICES_TO_A_ROW).to(tl.int64), column < PARTS * OUTPUTS
    if scales is None:
        total = _gemm_tile(x, x_row, live, matrices, matrix_row, real, X_STRIDE, DEPTH, STEP)
    else:
        total = SCALED_TILE(
            x, x_scales, x_row, live, matrices, scales, matrix_row, real,
            X_STRIDE, DEPTH, BLOCK, STEP,
        )  # fmt: skip

    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        y = activation_of(gate, ACTIVATION) * up
    else:
        y = total if ACTIVATION is None else activation_of(total, ACTIVATION)
    output = tl.program_id(1) * (COLUMNS // PARTS) + tl.arange(0, COLUMNS // PARTS)[None, :]
    at = out + choice.to(tl.int64)[:, None] * OUTPUTS + output
    tl.store(at, y, live[:, None] & (output < OUTPUTS))


@triton.jit
def _gemm_tile(
    x: tensor, x_row: tensor, live: tensor, matrices: tensor, matrix_row: tensor, real: tensor,
    X_STRIDE: constexpr, DEPTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    depth = tl.arange(0, STEP)
    left = x + x_row[:, None] * X_STRIDE + depth[None, :]
    right = matrices + matrix_row[None, :] * DEPTH + depth[:, None]
    total = tl.zeros((x_row.shape[0], matrix_row.shape[0]), tl.float32)
    for done in range(0, DEPTH, STEP):
        in_left, in_right = live[:, None], real[None, :]
        if DEPTH % STEP:
            inside = depth + done < DEPTH
            in_left, in_right = in_left & inside[None, :], in_right & inside[:, None]
        total = dot(tl.load(left + done, in_left, 0.0), tl.load(right + done, in_right, 0.0), total)
    return total
