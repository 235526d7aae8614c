"""The operations that every model uses: GEMMs, norms, activations, bookkeeping and sampling."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.step import Progress, Step

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"]
Result = TypeVar("Result")
Gemm = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as `BasicKernels.linear`


class NormWeights(NamedTuple):
    """A norm scales by `offset` + `weight`. A centred one is a LayerNorm, and any other is RMS."""

    weight: Tensor | None  # None: there is no norm, and only the residual add
    bias: Tensor | None
    eps: float
    offset: float
    centred: bool


class WiderGroups(NamedTuple):
    """A norm's groups are only parts of groups of `width` channels, which span several ranks."""

    width: int
    # From each part's sum of squares, in float32 [token, part], to that of its whole group.
    total: Callable[[Tensor], Tensor]


class ConvGates(NamedTuple):
    """What multiplies a convolution's input, and its output. Each is laid out as the input."""

    before: Tensor
    after: Tensor


class SamplingRows(NamedTuple):
    """Every row's sampling parameters, on the device."""

    settings: Tensor  # [row, (temperature, min_p, top_k, top_p)]; a top_k of 0 keeps all
    seeds: Tensor  # [row]


class SplitKPartials(NamedTuple):
    """What `linear_add` leaves of a GEMM for `add_norm` to sum into the residual.

    Split-K leaves two parts, a plain GEMM one, and a GEMM with a fused residual add none.
    """

    parts: Tensor  # [part, token, width]
    normed: Tensor | None = None  # the next block's norm of the residual, if that is done too


def parts_of(x: Tensor | SplitKPartials) -> Tensor:
    """A block's output as [part, token, width]. A whole tensor is one part."""
    return x.parts if isinstance(x, SplitKPartials) else x[None]


class NormGemv(Protocol):
    def __call__(
        self,
        x: Tensor,
        norm: NormWeights,
        weight: Tensor,
        activation: Activation | None,
        gated: bool,
        upcoming: Tensor | None = None,
    ) -> Tensor:
        """The activation of RMSNorm(x) @ weight.T, for one token and in one launch.

        If `gated`, it is the activation of the result's first half, times the second half.
        `upcoming` is a hint, as in `linear_add_before`.
        """


class BasicKernels(Protocol):
    norm_gemv: NormGemv | None = None  # only in a backend where it saves time

    def start_beside(self, work: Callable[[], Result], /) -> Callable[[], Result]:
        """Start `work`, perhaps on another stream. Return a function that waits for its result.

        The caller keeps the work's inputs alive until then.
        """
        result = work()
        return lambda: result

    def prepare_inputs(self, step: Step, progress: Progress) -> None:
        """Fill in the step's positions, KV slots, folds and sampled ids, and advance its rows."""

    def copy_pages(self, pages: Tensor, moves: Tensor) -> None:
        """Copy each of `moves`, int64 [move, (source, target)]. A target is in no other move."""

    def pack(self, weight: Tensor) -> Tensor:
        """Return the weight in the layout that `linear` reads fastest."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """x @ weight.T + bias."""

    def linear_add(self, residual: Tensor, x: Tensor, weight: Tensor) -> SplitKPartials:
        """Start adding x @ weight.T to `residual`, and return what is left for `add_norm`."""

    def linear_add_before(
        self, residual: Tensor, x: Tensor, weight: Tensor, upcoming: Tensor | None
    ) -> SplitKPartials:
        """`linear_add`, with a hint: the `upcoming` matrix is read next, and may be prefetched."""
        return self.linear_add(residual, x, weight)

    def linear_into(self, y: Tensor, columns: Tensor, x: Tensor, weight: Tensor) -> None:
        """Add x @ weight.T to these `columns` of `y`. The weight has only a few rows."""

    def linear_by_head(self, x: Tensor, weights: Tensor) -> Tensor:
        """[token, head, input] times [head, output, input]. The result is contiguous."""

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Each row's log-probabilities."""

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        """The LM head's GEMM, with a float32 result."""

    def add_norm(
        self,
        x: Tensor | SplitKPartials,
        x_scale: float,
        residual: Tensor | None,
        weights: NormWeights,
    ) -> Tensor:
        """Add `x_scale` * x to `residual` in place, and return the norm of the sum.

        Partials need a residual.
        """

    def gated_rms_norm(
        self,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        groups: int,
        eps: float,
        norm_before_gate: bool,
        wider: WiderGroups | None = None,
        activation: Activation = "silu",
    ) -> Tensor:
        """Each group's norm of x * activation(gate), or of x before the gate.

        With no weight it only gates, and with no gate it only normalises.
        """

    def activate(self, x: Tensor, activation: Activation, factor: Tensor | None) -> Tensor:
        """activation(x) * factor. If x is narrower, neighbouring channels share each of its own."""

    def adapted_gate(
        self, x: Tensor, low_rank: Tensor, lora_b: Tensor, activation: Activation
    ) -> Tensor:
        """activation(gate) * up, where gate and up are the halves of x + low_rank @ lora_b.T."""

    def causal_conv(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        window: Tiles,
        step: Step,
        gates: ConvGates | None = None,
    ) -> Tensor:
        """SiLU of a depthwise convolution by `taps` [tap, channel], oldest tap first.

        With `gates` there is no SiLU.
        The window's one tile holds the input of position p in entry p % its length.
        """

    def sample(
        self, logits: Tensor, rows: Tensor, sampling: SamplingRows, progress: Progress
    ) -> Tensor:
        """Draw a token for each row, and keep it as the row's last.

        The filters apply in the order min_p, top_k, top_p, and keep ties. The noise is a function
        of seed, position and token id alone, so a sequence's draws don't depend on its batch.
        A row whose logits aren't finite returns `NO_TOKEN`, and keeps a valid id as its last.
        """
