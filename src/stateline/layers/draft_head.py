"""A model's own head for multi-token prediction (MTP), which drafts the tokens after the next."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from stateline.cache.specs import TileSpec
from stateline.kernels import Step
from stateline.kernels.step import UNDO
from stateline.layers.attention import Attention
from stateline.layers.block import Block
from stateline.layers.linear import Linear
from stateline.layers.norm import RMSNorm


class DraftHead(nn.Module):
    """From a token's embedding and the hidden state before it, predicts the token's hidden state.

    `project` joins the two, and then come an attention block and blocks without memory.

    Training puts that pair at the hidden state's position. Here it is at the token's, one later, so
    that a KV slot depends on no later token, and the prefix cache's keys cover it. Slot 0 is then
    empty, and RoPE sees only distances. The latest hidden states are part of the sequence's state.
    """

    def __init__(
        self,
        embedding_norm: RMSNorm,
        hidden_norm: RMSNorm,
        project: Linear,
        blocks: Sequence[Block],
        final_norm: RMSNorm,
    ) -> None:
        super().__init__()
        self.embedding_norm = embedding_norm
        self.hidden_norm = hidden_norm
        self.project = project
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = final_norm
        self.window = TileSpec(1, (1 + UNDO, final_norm.width), "model", rows_per_draft=1)
        self.memory = (self.window,)

    def store_kv(self, embedded: Tensor, hidden: Tensor, step: Step) -> None:
        """Take in the target's step, given its final hidden states. Only KV is computed."""
        previous = step.kernels.shift_tokens(hidden, step.arena.tiles[self.window], step)
        block = self.blocks[0]
        assert isinstance(block, Block) and isinstance(block.layer, Attention)
        block.layer.store_kv(block.norm(self._join(embedded, previous, step), None, step), step)

    def forward(self, embedded: Tensor, previous: Tensor | None, step: Step) -> Tensor:
        """Predict the hidden states of single-token spans. `previous` defaults to the target's."""
        if previous is None:
            previous = step.kernels.shift_tokens(None, step.arena.tiles[self.window], step)
        x, step = self._join(embedded, previous, step), replace(step, first_key=1)
        residual = torch.zeros_like(x)
        for block in self.blocks:
            x = block(x, residual, step)
        return self.final_norm(x, residual, step)

    def _join(self, embedded: Tensor, previous: Tensor, step: Step) -> Tensor:
        both = self.embedding_norm(embedded, None, step), self.hidden_norm(previous, None, step)
        return self.project(torch.cat(both, dim=1), step)
