"""Dense feed-forward layers, with and without a gate. `inner` is the intermediate size."""

from collections.abc import Sequence

from torch import Tensor

from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.kernels.interface.basic import Activation
from stateline.layers.block import ProjectedLayer
from stateline.layers.linear import DeferredNorm, LayerInput, Linear


class GatedMLP(ProjectedLayer):
    """down(activation(gate(x)) * up(x)). With one name in `inputs`, it stores gate and then up."""

    def __init__(
        self,
        name: str,
        width: int,
        inner: int,
        bias: bool = False,
        *,
        activation: Activation = "silu",
        inputs: Sequence[str] = ("gate_proj", "up_proj"),
        output: str = "down_proj",
    ) -> None:
        super().__init__()
        self.inner = inner
        self.activation = activation
        outputs = {f"{name}.{stored}": 2 * inner // len(inputs) for stored in inputs}
        self.gate_up = Linear(width, outputs, bias)
        self.down = Linear(inner, {f"{name}.{output}": width}, bias)
        self.sharded_sizes = {"MLP channels": inner}

    def shard(self, group: Group) -> None:
        channels = Shard.even(self.inner, group)
        self.gate_up.make_column_parallel(channels + channels)
        self.down.make_row_parallel(channels, group)

    @property
    def output_projection(self) -> Linear:
        return self.down

    @property
    def input_projection(self) -> Linear:
        return self.gate_up

    def before_projection(self, x: LayerInput, context: Context) -> Tensor:
        if isinstance(x, DeferredNorm):
            return x.project(self.gate_up, self.activation, gated=True)
        gate, up = self.gate_up(x, context).chunk(2, dim=1)
        return context.kernels.activate(gate, self.activation, up)


class MLP(ProjectedLayer):
    """down(activation(up(x))), given the two projections' whole names."""

    def __init__(
        self,
        up: str,
        down: str,
        width: int,
        inner: int,
        activation: Activation,
        bias: bool = False,
        *,
        outputs: int | None = None,  # if not `width`
    ) -> None:
        super().__init__()
        self.inner = inner
        self.activation = activation
        self.up = Linear(width, {up: inner}, bias)
        self.down = Linear(inner, {down: outputs or width}, bias)
        self.sharded_sizes = {"MLP channels": inner}

    def shard(self, group: Group) -> None:
        channels = Shard.even(self.inner, group)
        self.up.make_column_parallel(channels)
        self.down.make_row_parallel(channels, group)

    @property
    def output_projection(self) -> Linear:
        return self.down

    @property
    def input_projection(self) -> Linear:
        return self.up

    def before_projection(self, x: LayerInput, context: Context) -> Tensor:
        if isinstance(x, DeferredNorm):
            return x.project(self.up, self.activation)
        return context.kernels.activate(self.up(x, context), self.activation, None)
