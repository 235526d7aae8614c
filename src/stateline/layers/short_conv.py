"""LFM2's mixer: a short convolution between two gates, whose only state is its last inputs."""

from torch import Tensor

from stateline.distributed import Group, Shard
from stateline.kernels import Step
from stateline.kernels.interface.basic import ConvGates
from stateline.layers.block import ProjectedLayer
from stateline.layers.linear import LayerInput, Linear
from stateline.layers.recurrent import CausalConv


class ShortConv(ProjectedLayer):
    """out_proj(C * conv(B * x)), where B, C and x are the thirds of a projection."""

    def __init__(self, name: str, width: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.width = width
        self.in_proj = Linear(width, {f"{name}.in_proj": 3 * width}, bias)
        self.conv = CausalConv(f"{name}.conv", width, taps, bias)
        self.out_proj = Linear(width, {f"{name}.out_proj": width}, bias)
        self.sharded_sizes = {"channels of a convolution": width}

    def shard(self, group: Group) -> None:
        channels = Shard.even(self.width, group)
        self.in_proj.make_column_parallel(channels.repeated(3))
        self.conv.keep(channels)
        self.out_proj.make_row_parallel(channels, group)

    @property
    def input_projection(self) -> Linear:
        return self.in_proj

    def before_projection(self, hidden: LayerInput, step: Step) -> Tensor:
        b, c, x = self.in_proj(hidden, step).chunk(3, dim=1)
        return self.conv(x, step, ConvGates(b, c))
