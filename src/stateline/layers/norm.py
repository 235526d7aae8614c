"""RMSNorm and LayerNorm with a fused residual add, and the RMSNorms inside layers."""

from functools import partial

from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.kernels.interface.basic import NormWeights, SplitKPartials, WiderGroups
from stateline.layers.weight import Weight, uniform


def norm_scale(name: str, width: int, offset: float = 0.0) -> Weight:
    return Weight({f"{name}.weight": width}, dummy=uniform(0.5 - offset, 1.5 - offset))


class RMSNorm(nn.Module):
    """Adds a block's output, times `input_scale`, to the residual stream, and normalises the sum.

    The output may be split-K partials, which it sums. With no residual, it normalises its input
    alone. It scales by `offset` + its weight. With no `name`, it only adds.
    """

    centred = False

    def __init__(
        self,
        name: str | None,
        width: int,
        eps: float,
        *,
        offset: float = 0.0,
        input_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.weight = norm_scale(name, width, offset) if name else None
        bias = Weight({f"{name}.bias": width}, dummy=uniform(-0.1, 0.1))
        self.bias = bias if self.centred else None
        self.width = width
        self.eps = eps
        self.offset = offset
        self.input_scale = input_scale

    def kernel_weights(self) -> NormWeights:
        weight = self.weight.data if self.weight else None
        bias = self.bias.data if self.bias else None
        return NormWeights(weight, bias, self.eps, self.offset, self.centred)

    def forward(
        self, x: Tensor | SplitKPartials, residual: Tensor | None, context: Context
    ) -> Tensor:
        return context.kernels.add_norm(x, self.input_scale, residual, self.kernel_weights())


class LayerNorm(RMSNorm):
    """As `RMSNorm`, but it also subtracts the mean and adds a bias."""

    centred = True


class ShardedRMSNorm(nn.Module):
    """An RMSNorm over all of a projection's outputs, which may be spread over ranks."""

    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight = norm_scale(name, width)
        self.eps = eps
        self.wider: WiderGroups | None = None

    def keep(self, channels: Shard, ranks: Group) -> None:
        """Ranks may repeat channels. All are repeated equally often, so the mean is the same."""
        self.weight.keep(channels)
        self.wider = WiderGroups(len(channels) * ranks.size, ranks.all_reduce)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return context.kernels.gated_rms_norm(
            x, None, self.weight.data, 1, self.eps, norm_before_gate=True, wider=self.wider
        )


class GatedRMSNorm(nn.Module):
    """Gates by SiLU and normalises each group of channels. With no `name`, it only gates."""

    def __init__(
        self, name: str | None, width: int, groups: int, eps: float, norm_before_gate: bool
    ) -> None:
        super().__init__()
        self.weight = norm_scale(name, width) if name else None
        self.groups = groups
        self.eps = eps
        self.norm_before_gate = norm_before_gate
        self.wider: WiderGroups | None = None

    def keep(self, channels: Shard, parts: int, ranks: Group) -> None:
        """Shard the norm to `channels`, which are equal `parts` that each lie within one group."""
        if self.weight:
            self.weight.keep(channels)
        if self.groups % ranks.size:
            total = partial(_group_totals, self.groups, ranks)
            self.wider = WiderGroups(channels.whole // self.groups, total)
        self.groups = parts

    def forward(self, x: Tensor, gate: Tensor, context: Context) -> Tensor:
        weight = self.weight.data if self.weight else None
        return context.kernels.gated_rms_norm(
            x, gate, weight, self.groups, self.eps, self.norm_before_gate, self.wider
        )


def _group_totals(groups: int, ranks: Group, sums: Tensor) -> Tensor:
    """Turn each part's sum of squares into that of its whole group, which spans ranks."""
    if groups == 1:
        return ranks.all_reduce(sums)
    # The gathered parts are in the order of the channels, so each group's are consecutive.
    parts = ranks.all_gather(sums).unflatten(1, (groups, -1))
    totals = parts.sum(2, keepdim=True).expand_as(parts).flatten(1)
    return totals.chunk(ranks.size, dim=1)[ranks.rank].clone()
