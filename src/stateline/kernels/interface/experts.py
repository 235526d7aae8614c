"""A mixture of experts (MoE): routing, the experts' MLPs and their weighted sum."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.interface.basic import Activation
from stateline.kernels.lora_batch import LoRA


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


class SharedExpert(NamedTuple):
    output: Tensor
    gate: Tensor | None  # [1, width]: the output is multiplied by sigmoid(gate . x)


class ExpertKernels(Protocol):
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
