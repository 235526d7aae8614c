"""Qwen3.5's vision tower, which encodes one image of any size as a grid of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stateline.config.image_settings import PatchShape
from stateline.distributed import Group, Shard
from stateline.kernels import Context
from stateline.kernels.interface.basic import Activation
from stateline.layers.block import Shardable
from stateline.layers.encoder import InlineEncoder
from stateline.layers.linear import Linear
from stateline.layers.mlp import MLP
from stateline.layers.norm import LayerNorm
from stateline.layers.rope import Rope, RopeAngles
from stateline.layers.weight import Weight, uniform
from stateline.protocol.worker_messages import EncoderInput

_EPS = 1e-6


@dataclass(frozen=True)
class PatchTowerConfig:
    """The sizes of a `PatchTower`."""

    width: int
    heads: int
    mlp_width: int
    activation: Activation
    layers: int
    patch: PatchShape
    table_side: int  # of the square table of position embeddings
    rope_theta: float
    text_width: int
    most_tokens: int  # that one image can become


class PatchTower(InlineEncoder):
    """A vision transformer with 2-D RoPE, which then merges each square of patches into a token.

    An input's data are the `pixels`, as bytes [row, column, colour], and the `scale` and `shift`
    that normalise each colour.
    """

    max_inputs = 16

    def __init__(self, name: str, config: PatchTowerConfig, rope_axes: tuple[int, ...]) -> None:
        super().__init__(rope_axes)
        self.config = config
        width, (size, frames, merge) = config.width, config.patch
        patches = f"{name}.patch_embed.proj"
        self.patch_weight = Weight({f"{patches}.weight": width}, 3, frames, size, size)
        self.patch_bias = Weight({f"{patches}.bias": width}, dummy=uniform(-0.1, 0.1))
        self.positions = Weight({f"{name}.pos_embed.weight": config.table_side**2}, width)
        # Half of a head's pairs turn with the row, and the other half with the column.
        pairs = width // config.heads // 4
        frequencies = tuple(config.rope_theta ** (-pair / pairs) for pair in range(pairs))
        self.rope_angles = RopeAngles(Rope(frequencies * 2))
        self.rope_angles.set_axes((0,) * pairs + (1,) * pairs)
        self.layers = nn.ModuleList(
            _PatchLayer(f"{name}.blocks.{index}", config) for index in range(config.layers)
        )
        self.merger_norm = LayerNorm(f"{name}.merger.norm", width, _EPS)
        merged = width * merge**2
        self.merger = _TowerMLP(f"{name}.merger", merged, merged, "gelu", config.text_width)

    def largest_input(self) -> EncoderInput:
        return self._blank_row(self.config.most_tokens)

    def smaller_inputs(self) -> list[EncoderInput]:
        powers = range((self.config.most_tokens - 1).bit_length())
        return [self._blank_row(1 << power) for power in powers]

    def _blank_row(self, tokens: int) -> EncoderInput:
        side = self.config.patch.token_side
        data: dict[str, np.ndarray] = {
            "pixels": np.zeros((side, tokens * side, 3), np.uint8),
            "scale": np.ones(3, np.float32),
            "shift": np.zeros(3, np.float32),
        }
        return EncoderInput(data, tokens, end_position=tokens, columns=tokens)

    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        rows, columns = (side // self.config.patch.patch_size for side in data["pixels"].shape[:2])
        x = self._embed_patches(data, context)
        x += self._position_embeddings(rows, columns)
        angles = self.rope_angles(self._coordinates(rows, columns))
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, angles, context)
        return self.merger(self.merger_norm(x, residual, context).view(length, -1), context)

    def _embed_patches(self, data: Mapping[str, Tensor], context: Context) -> Tensor:
        """A patch spans several frames of a video, so a still image is repeated."""
        (size, frames, _), weight = self.config.patch, self.patch_weight.data.flatten(1)
        pixels = (data["pixels"] * data["scale"] + data["shift"]).to(weight.dtype)
        grid = pixels.unflatten(1, (-1, size)).unflatten(0, (-1, size)).permute(0, 2, 4, 1, 3)
        patches = self._by_token(grid)[:, :, None].expand(-1, -1, frames, -1, -1)
        return context.kernels.linear(patches.flatten(1).contiguous(), weight, self.patch_bias.data)

    def _position_embeddings(self, rows: int, columns: int) -> Tensor:
        """Stretch the table over the image, corner to corner."""
        table, side = self.positions.data, self.config.table_side
        square = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        resized = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
        return self._by_token(resized[0].permute(1, 2, 0).to(table.dtype))

    def _coordinates(self, rows: int, columns: int) -> Tensor:
        sides = [torch.arange(n, device=self.positions.data.device) for n in (rows, columns)]
        return self._by_token(torch.stack(torch.meshgrid(sides, indexing="ij"), dim=2))

    def _by_token(self, grid: Tensor) -> Tensor:
        """Flatten [row, column, ...] so that the patches of each merged token are consecutive."""
        merge = self.config.patch.merge_size
        squares = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2)
        return squares.flatten(0, 3)


class _PatchLayer(nn.Module):
    """Attention and an MLP. As in the decoder, each norm adds its input to the residual stream."""

    def __init__(self, name: str, config: PatchTowerConfig) -> None:
        super().__init__()
        width = config.width
        self.attention_norm = LayerNorm(f"{name}.norm1", width, _EPS)
        self.attention = _PatchAttention(f"{name}.attn", width, config.heads)
        self.mlp_norm = LayerNorm(f"{name}.norm2", width, _EPS)
        self.mlp = _TowerMLP(f"{name}.mlp", width, config.mlp_width, config.activation, width)

    def forward(self, x: Tensor, residual: Tensor, angles: Tensor, context: Context) -> Tensor:
        x = self.attention(self.attention_norm(x, residual, context), angles, context)
        return self.mlp(self.mlp_norm(x, residual, context), context)


class _PatchAttention(Shardable):
    """Self-attention among all of an image's patches, with RoPE."""

    def __init__(self, name: str, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        self.qkv = Linear(width, {f"{name}.qkv": 3 * width}, bias=True)
        self.out = Linear(width, {f"{name}.proj": width}, bias=True)
        self.sharded_sizes = {}

    def shard(self, group: Group) -> None:
        if _can_shard(self.heads, self.out, group):
            channels = Shard.even(self.heads, group) * self.head_size
            self.qkv.make_column_parallel(channels.repeated(3))
            self.out.make_row_parallel(channels, group)

    def forward(self, x: Tensor, angles: Tensor, context: Context) -> Tensor:
        qkv = self.qkv(x, context).unflatten(1, (3, -1, self.head_size))
        context.kernels.rotate(qkv[:, :2].flatten(1, 2), angles)
        query, keys, values = qkv.unbind(1)
        mixed = context.kernels.attention.encoder(query, keys, values, self.head_size**-0.5)
        return self.out(mixed.flatten(1), context)


class _TowerMLP(MLP):
    """An MLP with biases, which stays whole where it can't be sharded."""

    def __init__(
        self, name: str, width: int, inner: int, activation: Activation, outputs: int
    ) -> None:
        up, down = f"{name}.linear_fc1", f"{name}.linear_fc2"
        super().__init__(up, down, width, inner, activation, bias=True, outputs=outputs)
        self.sharded_sizes = {}

    def shard(self, group: Group) -> None:
        if _can_shard(self.inner, self.down, group):
            super().shard(group)


def _can_shard(parts: int, output: Linear, group: Group) -> bool:
    """The tower is small, so it rules out no tensor_parallel_size that suits the text.

    Its sizes, such as 4,304, would leave ranks with pieces of a quantized format's groups.
    """
    return parts % group.size == 0 and not output.weight.quantized
