"""The trunk that every model shares: an embedding, residual blocks and an output head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stateline.cache.layout import MemorySpec
from stateline.kernels import Context, Step
from stateline.layers.encoder import Encoder
from stateline.layers.norm import RMSNorm
from stateline.layers.rope import Rope, RopeAngles
from stateline.layers.weight import Weight


class Block(nn.Module):
    """A norm and the layer that it feeds. The next norm adds the output to the residual."""

    def __init__(self, norm: RMSNorm, layer: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.layer = layer

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        return self.layer(self.norm(x, residual, step), step)


class Decoder(nn.Module):
    """A tied model passes one weight as both `embedding` and `head`.

    A block is called as `Block` is. It may replace what `residual` holds, in place.
    """

    def __init__(
        self,
        embedding: Weight,
        blocks: Sequence[nn.Module],
        final_norm: RMSNorm,
        head: Weight,
        rope: Rope | None = None,
        float32_residual: bool = False,
        *,
        logit_scale: float = 1.0,
        logit_bias: Weight | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = final_norm
        self.head = head
        self.rope_angles = RopeAngles(rope) if rope else None
        self.float32_residual = float32_residual
        self.logit_scale = logit_scale
        self.logit_bias = logit_bias
        self.encoder = encoder

    @property
    def vocab_size(self) -> int:
        return self.head.shape[0]

    def memory_specs(self) -> list[MemorySpec]:
        """What one sequence keeps in the arena: each layer lists its part as `memory`."""
        return [spec for layer in self.modules() for spec in getattr(layer, "memory", ())]

    def forward(self, step: Step) -> Tensor:
        if self.rope_angles:
            step.rope_angles = self.rope_angles(step.positions)
        x = step.embedded = nn.functional.embedding(step.token_ids, self.embedding.data)
        residual = torch.zeros_like(x, dtype=torch.float32 if self.float32_residual else None)
        for block in self.blocks:
            x = block(x, residual, step)
        return self.final_norm(x, residual, step)

    def logits(self, hidden: Tensor, context: Context) -> Tensor:
        logits = context.kernels.logits(hidden, self.head.data)
        if self.logit_scale != 1:
            logits *= self.logit_scale
        return logits.add_(self.logit_bias.data) if self.logit_bias else logits
