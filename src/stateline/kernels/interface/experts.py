"""A mixture of experts (MoE): routing, the experts' MLPs and their weighted sum."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.interface.basic import Activation, NormWeights
from stateline.kernels.lora_batch import LoRA

_MOST_GEMV_BYTES = 2**15  # of a row of all of a token's experts, which a program holds in registers


class Routing(NamedTuple):
    """How a token's logits become scores, which both choose its experts and weigh their outputs.

    Experts lie in `groups` equal groups. A token chooses within its `chosen_groups` best, where a
    group is as good as the sum of its two best experts.
    """

    chosen: int
    renormalise: bool  # the chosen scores are divided by their sum
    score: Literal["softmax", "sigmoid"] = "softmax"
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    eps: float = 0.0  # added to the sum that renormalises


class QuantizedExperts(NamedTuple):
    """A stack of experts' matrices that only its own format can multiply by."""

    shape: tuple[int, ...]  # [expert, output, input]
    linear: Callable[[Tensor, int], Tensor]  # by one expert's matrix
    grouped_gemm: Callable[[Tensor, Any], Tensor]  # takes the Triton backend's `GroupedGemm`


class ExpertWeights(NamedTuple):
    """`up` and `down` hold consecutive experts. With expert parallelism, they aren't all."""

    up: Tensor | QuantizedExperts  # [expert, inner, width]; a gate's rows come first
    down: Tensor | QuantizedExperts  # [expert, width, inner]
    activation: Activation
    choice_bias: Tensor | None  # [expert]: added to the scores for choosing, but not for weighing
    first_expert: int = 0
    up_lora: LoRA | None = None
    down_lora: LoRA | None = None

    @property
    def held(self) -> range:
        return range(self.first_expert, self.first_expert + self.up.shape[0])

    @property
    def gated(self) -> bool:
        return self.up.shape[1] > self.down.shape[2]

    @property
    def is_plain(self) -> bool:
        """Whether nothing is quantized, and no adapter applies."""
        unquantized = isinstance(self.up, Tensor) and isinstance(self.down, Tensor)
        return unquantized and not (self.up_lora or self.down_lora)

    def suit_gemvs(self, routing: Routing, shared_inner: int = 0) -> bool:
        """Whether two GEMVs can take one token through its experts, and a shared one so wide."""
        if not (self.is_plain and isinstance(self.down, Tensor)):
            return False
        _, width, inner = self.down.shape
        longest = max(routing.chosen * inner + shared_inner, 2 * width)
        return longest * self.down.itemsize <= _MOST_GEMV_BYTES


class SharedExpert(NamedTuple):
    output: Tensor
    gate: Tensor | None  # [1, width]: the output is multiplied by sigmoid(gate . x)


class SharedMatrices(NamedTuple):
    """A shared expert for the routed experts' kernels. It differs from those only in its size."""

    up: Tensor
    down: Tensor
    gate: Tensor | None  # as in `SharedExpert`


# It may still be running on another stream, and is then a function that waits for it.
PendingSharedExpert = SharedExpert | Callable[[], SharedExpert | None] | None


def wait_for_shared(shared: PendingSharedExpert) -> SharedExpert | None:
    return shared() if callable(shared) else shared


class ExpertsLayer(NamedTuple):
    """A whole layer's plain weights."""

    router: Tensor
    routing: Routing
    weights: ExpertWeights
    shared: SharedMatrices | None = None
    upcoming: Tensor | None = None  # the next block's first matrix, which may be prefetched


class AddTokenExperts(Protocol):
    def __call__(self, residual: Tensor, norm: NormWeights, layer: ExpertsLayer) -> None:
        """Add layer(RMSNorm(residual)) to `residual`, which is one token."""


class AddAndNorm(NamedTuple):
    """A residual stream to add to in place, and the RMSNorm of the sum."""

    residual: Tensor
    norm: NormWeights


class AddExpertsAndNorm(Protocol):
    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        weights: ExpertWeights,
        shared: PendingSharedExpert | SharedMatrices,
        then: AddAndNorm,
    ) -> Tensor:
        """`run_experts`, and `add_norm` of its result."""


class ExpertKernels(Protocol):
    add_token_experts: AddTokenExperts | None = None  # only in a backend where it saves time
    add_experts_and_norm: AddExpertsAndNorm | None = None  # likewise

    def takes_shared_matrices(
        self, x: Tensor, weights: ExpertWeights, shared: SharedMatrices
    ) -> bool:
        """Whether `add_experts_and_norm` would compute this shared expert with the others."""
        return False

    def prefetch_experts(self, tokens: int, routing: Routing, weights: ExpertWeights) -> None:
        """Perhaps start to bring into the cache the weights that `run_experts` will read first."""
        return

    def run_experts(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        weights: ExpertWeights,
        shared: SharedExpert | None,
    ) -> Tensor:
        """The weighted sum of each token's chosen experts, plus the shared one.

        `logits` is float32 [token, expert]. A chosen expert that `weights` lacks adds nothing.
        """
