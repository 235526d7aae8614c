"""Mllama's vision tower, which encodes one image that has been cut into square tiles."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from stateline.kernels import Context
from stateline.layers.attention import AttentionConfig, BidirectionalAttention
from stateline.layers.encoder import Encoder
from stateline.layers.linear import Linear
from stateline.layers.mlp import MLP
from stateline.layers.norm import LayerNorm
from stateline.layers.weight import Weight
from stateline.protocol.worker_messages import EncoderInput

_TILE_ALIGNMENT = 8  # the authors pad each tile's tokens to a multiple, and that padding is seen
_OUTER_EPS = 1e-5  # the config's norm_eps is for the norms inside the layers only


@dataclass(frozen=True)
class VisionConfig:
    attention: AttentionConfig
    mlp_width: int
    eps: float
    local_layers: int
    global_layers: int
    taps: list[int]  # the local layers whose inputs join the output
    patch_size: int
    patches_across: int  # in one tile
    max_tiles: int
    grids: int  # the ways to lay tiles out

    @property
    def tile_tokens(self) -> int:
        return self.patches_across**2 + 1  # and a class token


def tanh_gate(name: str) -> Weight:
    return Weight({name: 1}, arrange=torch.tanh)


class VisionTower(Encoder):
    """Encodes one image with a local and then a global transformer, and projects it for the text.

    An input's data are the real `tiles`, as bytes [tile, row, column, colour], the `scale` and
    `shift` that normalise each colour, and the `grid`'s number, counted from 1.
    """

    max_inputs = 16

    def __init__(self, name: str, config: VisionConfig, projector: Linear) -> None:
        super().__init__()
        self.config = config
        width, patch = config.attention.width, config.patch_size
        self.patches = Weight({f"{name}.patch_embedding.weight": width}, 3, patch, patch)
        self.class_token = Weight({f"{name}.class_embedding": width})
        positions = f"{name}.gated_positional_embedding"
        self.positions = Weight({f"{positions}.embedding": config.tile_tokens}, width)
        self.tile_positions = _GridEmbedding(
            positions, "tile_embedding", config, config.tile_tokens
        )
        self.tiles_before, self.tiles_after = (
            _GridEmbedding(f"{name}.{when}_tile_positional_embedding", "embedding", config, 1)
            for when in ("pre", "post")
        )
        self.norm_before = LayerNorm(f"{name}.layernorm_pre", width, _OUTER_EPS)
        self.norm_between = LayerNorm(f"{name}.layernorm_post", width, _OUTER_EPS)
        self.local_layers = nn.ModuleList(
            _VisionLayer(f"{name}.transformer.layers.{index}", config, gated=False)
            for index in range(config.local_layers)
        )
        self.global_layers = nn.ModuleList(
            _VisionLayer(f"{name}.global_transformer.layers.{index}", config, gated=True)
            for index in range(config.global_layers)
        )
        self.projector = projector

    def largest_input(self) -> EncoderInput:
        config = self.config
        side = config.patches_across * config.patch_size
        data: dict[str, np.ndarray] = {
            "tiles": np.zeros((config.max_tiles, side, side, 3), np.uint8),
            "scale": np.ones(3, np.float32),
            "shift": np.zeros(3, np.float32),
            "grid": np.array([config.grids]),
        }
        return EncoderInput(data, config.max_tiles * config.tile_tokens)

    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        config = self.config
        x = self.norm_before(self._embed(data, context), None, context)
        # Attention ignores order, so all tiles' padding goes last, and the real tokens lead.
        unpadded, padding = len(x), config.max_tiles * (-config.tile_tokens % _TILE_ALIGNMENT)
        x = nn.functional.pad(x, (0, 0, 0, padding))

        tapped = {}
        for index, layer in enumerate(self.local_layers):
            if index in config.taps:
                tapped[index] = x[:length].clone()
            x = layer(x, length, context)
        tapped[config.local_layers] = x[:length]

        x, of_tiles = self.norm_between(x, None, context), self.tiles_after(data["grid"])
        for tokens in x.split([unpadded, padding]):
            tokens.unflatten(0, (config.max_tiles, -1)).add_(of_tiles)
        for layer in self.global_layers:
            x = layer(x, length, context)

        taps = torch.stack([tapped[index] for index in config.taps], dim=2).flatten(1)
        return self.projector(torch.cat((x[:length], taps), dim=1), context)

    def _embed(self, data: Mapping[str, Tensor], context: Context) -> Tensor:
        """Embed all `max_tiles` tiles. Those that the image lacks have zeros for pixels."""
        config, weight = self.config, self.patches.data.flatten(1)
        real, across, size = len(data["tiles"]), config.patches_across, config.patch_size
        pixels = (data["tiles"] * data["scale"] + data["shift"]).to(weight.dtype)
        patches = pixels.view(real, across, size, across, size, 3).permute(0, 1, 3, 5, 2, 4)
        embedded = context.kernels.linear(patches.reshape(real * across**2, -1), weight, None)

        x = embedded.new_zeros(config.max_tiles, config.tile_tokens, len(weight))
        x[:real, 1:] = embedded.unflatten(0, (real, -1))
        x[:, 1:] += self.tiles_before(data["grid"])
        x[:, 0] = self.class_token.data
        x += (1 - self.tile_positions.gate.data) * self.positions.data
        return x.add_(self.tile_positions(data["grid"])).flatten(0, 1)


class _GridEmbedding(nn.Module):
    """A gated position embedding, [tile, token, width], learned for each grid of tiles."""

    def __init__(self, name: str, table: str, config: VisionConfig, tokens: int) -> None:
        super().__init__()
        self.shape = (config.max_tiles, tokens, config.attention.width)
        row = config.max_tiles * tokens * config.attention.width
        self.table = Weight({f"{name}.{table}.weight": config.grids + 1}, row)
        self.gate = tanh_gate(f"{name}.gate")

    def forward(self, grid: Tensor) -> Tensor:
        return self.table.data.index_select(0, grid).view(self.shape) * self.gate.data


class _VisionLayer(nn.Module):
    def __init__(self, name: str, config: VisionConfig, gated: bool) -> None:
        super().__init__()
        width = config.attention.width
        self.attention_norm = LayerNorm(f"{name}.input_layernorm", width, config.eps)
        self.attention = BidirectionalAttention(f"{name}.self_attn", config.attention)
        self.mlp_norm = LayerNorm(f"{name}.post_attention_layernorm", width, config.eps)
        self.mlp = MLP(f"{name}.mlp.fc1", f"{name}.mlp.fc2", width, config.mlp_width, "gelu", True)
        self.attention_gate = tanh_gate(f"{name}.gate_attn") if gated else None
        self.mlp_gate = tanh_gate(f"{name}.gate_ffn") if gated else None

    def forward(self, x: Tensor, real_count: int, context: Context) -> Tensor:
        """Add attention's output and then the MLP's to `x`, in place."""
        attended = self.attention(self.attention_norm(x, None, context), context, real_count)
        hidden = self.mlp_norm(_gated(attended, self.attention_gate), x, context)
        return x.add_(_gated(self.mlp(hidden, context), self.mlp_gate))


def _gated(x: Tensor, gate: Weight | None) -> Tensor:
    return x.mul_(gate.data) if gate else x
