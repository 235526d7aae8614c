"""What the recurrent layers share: the short convolution, and their ring's place in the arena."""

from collections.abc import Mapping

from torch import Tensor, nn

from stateline.cache.specs import Precision, TileSpec
from stateline.distributed import Shard
from stateline.kernels import Step
from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.step import FOLD, SCAN_BLOCK, UNDO
from stateline.layers.weight import Weight, uniform


class CausalConv(nn.Module):
    """A depthwise causal convolution, with SiLU or two gates. It keeps its last inputs."""

    def __init__(
        self,
        name: str,
        channels: int,
        size: int,
        bias: bool,
        parts: Mapping[str, int] | None = None,
    ) -> None:
        """`parts` are the names and channels of the taps, if they may be stored in several."""
        super().__init__()
        stored = {f"{part}.weight": rows for part, rows in (parts or {name: channels}).items()}
        self.taps = Weight(stored, 1, size, arrange=lambda w: w[:, 0].T)
        if len(stored) > 1:
            self.taps.joined_name = f"{name}.weight"
        self.bias = Weight({f"{name}.bias": channels}, dummy=uniform(-0.1, 0.1)) if bias else None
        self._declare_memory()

    def keep(self, channels: Shard) -> None:
        for weight in filter(None, (self.taps, self.bias)):
            weight.keep(channels)
        self._declare_memory()

    def _declare_memory(self) -> None:
        channels, _, size = self.taps.shape
        self.window = TileSpec(1, (size - 1 + UNDO, channels), "model", rows_per_draft=1)
        self.memory = (self.window,)

    def forward(self, x: Tensor, step: Step, gates: ConvGates | None = None) -> Tensor:
        bias, window = self.bias.data if self.bias else None, step.arena.tiles[self.window]
        return step.kernels.causal_conv(x, self.taps.data, bias, window, step, gates)


class Recurrence(nn.Module):
    """A module with a state, and rings that hold the inputs that are not yet folded into it."""

    fold = FOLD
    dt_precision: Precision = "float32"  # in the ring

    def make_batch_invariant(self) -> None:
        """Those kernels fold less often, and keep dt as it came."""
        self.fold, self.dt_precision = SCAN_BLOCK, "model"
        self._declare_memory()

    def _declare_memory(self) -> None:
        raise NotImplementedError

    def _ring(self, count: int, entry_size: int, precision: Precision) -> TileSpec:
        """A draft adds two entries: one as it is verified, and one while it waits to be folded."""
        return TileSpec(count, (self.fold + UNDO, entry_size), precision, rows_per_draft=2)
