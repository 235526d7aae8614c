"""The residual block, which is a norm and the layer that it feeds, and the layers' interfaces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from stateline.distributed import Group
from stateline.kernels import Step
from stateline.kernels.interface.basic import SplitKPartials
from stateline.layers.builtin import is_builtin
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm


class Shardable(nn.Module, ABC):
    """A layer that can be sharded across ranks. Each still takes and returns whole tensors.

    It is built whole and sharded once: before weights are loaded, and after the layers inside it.
    """

    # The whole layer's sizes that `tensor_parallel_size` must divide, by their names in an error.
    sharded_sizes: Mapping[str, int]

    @abstractmethod
    def shard(self, group: Group) -> None:
        """Keep only this rank's shard of the weights and of the memory."""


BlockOutput = Tensor | SplitKPartials
FusedForward = Callable[[BlockOutput, Tensor, Step], BlockOutput]


class ProjectedLayer(Shardable):
    """A layer that ends in an output projection, and declares it so that it can be fused.

    A subclass implements `before_projection` in place of `forward`, which fusion bypasses.
    """

    out_proj: Linear  # a layer that calls it something else overrides `output_projection`

    @property
    def output_projection(self) -> Linear:
        return self.out_proj

    @property
    def input_projection(self) -> Linear | None:
        """The only reader of the layer's input, if it has one. It may get a `DeferredNorm`."""
        return None

    @abstractmethod
    def before_projection(self, x: Tensor, step: Step, /) -> Tensor:
        """All of the layer but its output projection, whose input this returns."""

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.output_projection(self.before_projection(x, step), step)


class NormedOutput(nn.Module):
    """A layer with a norm after it, before its output joins the residual stream."""

    def __init__(self, layer: nn.Module, norm: RMSNorm) -> None:
        super().__init__()
        self.layer = layer
        self.norm = norm

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.norm(self.layer(x, step), None, step)


class ParallelLayers(nn.Module):
    """Two layers that read one input, and whose outputs add."""

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.second = second

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.first(x, step) + self.second(x, step)


class Block(nn.Module):
    """A norm and the layer that it feeds. The next block's norm adds the output to the residual.

    `optimizations.py` may give it a `fused` form of its work, which it then runs instead.
    """

    def __init__(self, norm: RMSNorm, layer: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.layer = layer

    def layer_input(self, x: BlockOutput, residual: Tensor, step: Step) -> Tensor:
        """Add the previous block's output to the residual, in place, and normalise the sum."""
        if isinstance(x, SplitKPartials) and x.normed is not None:
            return x.normed
        return self.norm(x, residual, step)

    def forward(
        self, x: BlockOutput, residual: Tensor, step: Step, fused: FusedForward | None = None
    ) -> BlockOutput:
        if fused:
            return fused(x, residual, step)
        return self.layer(self.layer_input(x, residual, step), step)


class BlockWrapper(nn.Module):
    """The base of what the engine puts around a block, such as a fetch of its offloaded weights.

    Unlike a hook, it leaves the block its optimizations, and so changes no rounding. It is called
    as `Block` is, and passes on its keyword arguments.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block


def unwrapped(block: nn.Module) -> nn.Module:
    """The block inside any wrappers. One that has been given a hook counts as a change."""
    while isinstance(block, BlockWrapper) and is_builtin(block):
        block = block.block
    return block
