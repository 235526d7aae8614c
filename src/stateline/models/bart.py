"""BART: an encoder reads the prompt, and a decoder with learned positions writes the output."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from stateline.config.hf_config import Config, divide
from stateline.kernels import Context, Step
from stateline.layers.attention import Attention, AttentionConfig, BidirectionalAttention
from stateline.layers.cross_attention import ProjectedCrossAttention
from stateline.layers.decoder import Decoder
from stateline.layers.encoder import Encoder
from stateline.layers.mlp import MLP
from stateline.layers.norm import LayerNorm
from stateline.layers.vocab_parallel import VocabParallelEmbedding
from stateline.layers.weight import Weight
from stateline.models.base.model import Blueprint
from stateline.protocol.worker_messages import EncoderInput

PREPROCESSOR = "stateline.frontend.preprocess:EncoderDecoderPreprocessor"
EPS = 1e-5
FIRST_POSITION = 2  # fairseq keeps the rows before it for padding
EMBEDDING = "model.shared."
# What comes before the MLP in each layer, by stored name.
MIXERS: dict[str, dict[str, Callable[[str, AttentionConfig], nn.Module]]] = {
    "encoder": {"self_attn": BidirectionalAttention},
    "decoder": {"self_attn": Attention, "encoder_attn": ProjectedCrossAttention},
}


class PostNormBlock(nn.Module):
    """A post-norm block. Its norm ends the layer before, and gives the new residual."""

    def __init__(self, norm: LayerNorm, layer: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.layer = layer

    def forward(self, x: Tensor, residual: Tensor, step: Context) -> Tensor:
        return self.layer(residual.copy_(self.norm(x, residual, step)), step)


class Positions(nn.Module):
    """A stack's first block: it scales the embeddings, and adds a vector for each position."""

    def __init__(self, name: str, count: int, width: int, scale: float) -> None:
        super().__init__()
        self.count = count
        self.scale = scale
        self.table = Weight({f"{name}.embed_positions.weight": FIRST_POSITION + count}, width)

    def add(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.table.data[FIRST_POSITION:].index_select(0, positions).add_(x * self.scale)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        return self.add(x, step.positions.clamp(0, self.count - 1))  # padding's may be anything


class TextEncoder(Encoder):
    """BART's encoder, which reads the prompt. An input's data are its `token_ids`."""

    max_inputs = 1

    def __init__(
        self,
        embedding: Weight,
        positions: Positions,
        blocks: list[nn.Module],
        final_norm: LayerNorm,
    ) -> None:
        super().__init__()
        self.tokens = VocabParallelEmbedding(embedding)
        self.positions = positions
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = final_norm

    def largest_input(self) -> EncoderInput:
        count = self.positions.count
        return EncoderInput({"token_ids": np.zeros(count, np.int64)}, count)

    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        x = self.tokens.embed(data["token_ids"])
        x = self.positions.add(x, torch.arange(length, device=x.device))
        residual = torch.zeros_like(x)
        for block in self.blocks:
            x = block(x, residual, context)
        return self.final_norm(x, residual, context)


def build(config: Config) -> Blueprint:
    config.refuse_unless("activation_function", "gelu", feature='activations other than "gelu"')
    config.refuse_unless("tie_word_embeddings", True, feature="an untied head in BART")
    config.refuse_unless("is_encoder_decoder", True, feature="BART without its encoder")
    for key in ("normalize_before", "add_final_layer_norm", "static_position_embeddings"):
        config.refuse_unless(key, False, feature="mBART's or Marian's layout")
    config.refuse_unless("normalize_embedding", True, feature="Marian's layout")

    width = config.size(("d_model", "hidden_size"), 1024)
    embedding = Weight({f"{EMBEDDING}weight": config.size("vocab_size", 50265)}, width)
    encoder = TextEncoder(embedding, *_stack(config, "encoder", width))
    positions, blocks, final_norm = _stack(config, "decoder", width)
    # The bias is a buffer of zeros that training never changes, and some checkpoints lack it.
    logit_bias = Weight({"final_logits_bias": 1}, embedding.shape[0], optional=True)
    decoder = Decoder(
        embedding,
        [positions, *blocks],
        final_norm,
        embedding,
        logit_bias=logit_bias,
        encoder=encoder,
    )
    # The pretrained checkpoints are saved as a BartModel, whose names lack the "model.".
    renamed = {f"{part}.": f"model.{part}." for part in ("shared", *MIXERS)}
    renamed |= {f"model.{side}.embed_tokens.": EMBEDDING for side in MIXERS}
    return Blueprint(
        decoder, positions.count, renamed, ignored=("*coder.version",), preprocessor=PREPROCESSOR
    )


def _stack(config: Config, side: str, width: int) -> tuple[Positions, list[nn.Module], LayerNorm]:
    heads_key = f"{side}_attention_heads"
    heads, mlp_width = config.size(heads_key, 16), config.size(f"{side}_ffn_dim", 4096)
    head_size = divide(width, heads, "d_model", heads_key)
    attention = AttentionConfig(width, heads, heads, head_size, bias=True, output_name="out_proj")

    blocks: list[nn.Module] = []
    norm = LayerNorm(f"model.{side}.layernorm_embedding", width, EPS)
    for index in range(config.size((f"{side}_layers", "num_hidden_layers"), 12)):
        name = f"model.{side}.layers.{index}"
        for part, mixer in MIXERS[side].items():
            blocks.append(PostNormBlock(norm, mixer(f"{name}.{part}", attention)))
            norm = LayerNorm(f"{name}.{part}_layer_norm", width, EPS)
        mlp = MLP(f"{name}.fc1", f"{name}.fc2", width, mlp_width, "gelu", bias=True)
        blocks.append(PostNormBlock(norm, mlp))
        norm = LayerNorm(f"{name}.final_layer_norm", width, EPS)

    scale = width**0.5 if config.flag("scale_embedding", False) else 1.0
    count = config.size("max_position_embeddings", 1024)
    return Positions(f"model.{side}", count, width, scale), blocks, norm
