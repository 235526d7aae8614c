"""The short causal convolution, continued from each sequence's window of past inputs."""

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.step import Step
from stateline.kernels.torch.spans import recurrent_groups


def causal_conv(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    window: Tiles,
    step: Step,
    gates: ConvGates | None = None,
) -> Tensor:
    x = x * gates.before if gates else x
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    entries = window.slots.shape[2]
    for group in step.once(recurrent_groups):
        page, slot = window.index(group.state_pages)
        earlier = group.positions[:, :1] + torch.arange(1 - len(taps), 0, device=x.device)
        history = window.slots[page, slot, earlier % entries].where(earlier[..., None] >= 0, 0)
        new = x[group.tokens]
        window.slots[page, slot, group.positions[:, -entries:] % entries] = new[:, -entries:]

        inputs, size = torch.cat((history, new), dim=1).float(), new.shape[1]
        total = inputs[:, :size] * taps[0]
        for tap in range(1, len(taps)):
            total.addcmul_(inputs[:, tap : tap + size], taps[tap])
        total = total if bias is None else total.add_(bias)
        total = total.mul_(gates.after[group.tokens]) if gates else F.silu(total)
        out[group.tokens] = total.to(x.dtype)
    return out
