"""Llama 3.2 Vision: a Llama in which some layers attend to images, and not to the text."""

from dataclasses import replace

from torch import Tensor, nn

from stateline.config.hf_config import Config, config_error, divide
from stateline.errors import UnsupportedArgumentError
from stateline.kernels import Step
from stateline.layers.attention import Attention, AttentionConfig
from stateline.layers.block import Block
from stateline.layers.cross_attention import ProjectedCrossAttention
from stateline.layers.decoder import Decoder
from stateline.layers.linear import Linear
from stateline.layers.matrix import HeadMatrix
from stateline.layers.mllama_vision import VisionConfig, VisionTower, tanh_gate
from stateline.layers.mlp import GatedMLP
from stateline.layers.norm import RMSNorm
from stateline.layers.weight import Weight
from stateline.models.base.model import Blueprint, ImageOptions, Vision
from stateline.models.base.parts import read_attention, require_silu
from stateline.models.base.rope_config import read_rope, require_full_rope

TEXT = "language_model.model"
PREPROCESSOR = "stateline.frontend.multimodal.cross_attended:TiledImagePreprocessor"
INPUT_ONLY_TOKENS = 8  # the embedding's rows beyond the head's; the image token is one


class ImageBranch(nn.Module):
    """Gates a layer's output, and zeroes it for the tokens that see no image."""

    def __init__(self, gate: str, layer: nn.Module) -> None:
        super().__init__()
        self.gate = tanh_gate(gate)
        self.layer = layer

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.layer(x, step).mul_(self.gate.data).masked_fill_(step.once(_sees_no_image), 0)


def _sees_no_image(step: Step) -> Tensor:
    return step.cross_ranges[:, 1:] <= step.cross_ranges[:, :1]


def build(config: Config) -> Blueprint:
    text = config.nested("text_config", takes_outer_overrides=True)
    require_silu(text)
    require_full_rope(text, "Mllama")
    text.refuse_unless("attention_bias", False, feature="biases in Mllama's attention")
    text.refuse_unless("tie_word_embeddings", False, feature="a tied head in Mllama")
    width, eps = text.size("hidden_size", 4096), text.number("rms_norm_eps", 1e-5)
    mlp_width = text.size("intermediate_size", 14336)
    attention = read_attention(text, width, default_kv_heads=8)
    text.stored = {"rope_theta": 500_000.0, **text.stored}
    rope, max_length = read_rope(
        text, attention.head_size, text.size("max_position_embeddings", 131_072)
    )
    cross_layers = _indices(text, "cross_attention_layers", list(range(3, 40, 5)))

    blocks = []
    for index in range(text.size("num_hidden_layers", 40)):
        name = f"{TEXT}.layers.{index}"
        mixer: nn.Module
        mlp: nn.Module = GatedMLP(f"{name}.mlp", width, mlp_width)
        if index in cross_layers:
            mixer = ProjectedCrossAttention(
                f"{name}.cross_attn", replace(attention, qk_norm_eps=eps)
            )
            mixer = ImageBranch(f"{name}.cross_attn_attn_gate", mixer)
            mlp = ImageBranch(f"{name}.cross_attn_mlp_gate", mlp)
        else:
            mixer = Attention(f"{name}.self_attn", attention)
        blocks += [
            Block(RMSNorm(f"{name}.input_layernorm", width, eps), mixer),
            Block(RMSNorm(f"{name}.post_attention_layernorm", width, eps), mlp),
        ]

    vocab_size = text.size("vocab_size", 128_256)
    rows = vocab_size + INPUT_ONLY_TOKENS
    if (image_token := config.size("image_token_index", 128_256)) >= rows:
        raise config_error(f"image_token_index ({image_token}) is beyond the embedding ({rows})")
    tower = _vision_tower(config.nested("vision_config"), width)
    decoder = Decoder(
        Weight({f"{TEXT}.embed_tokens.weight": rows}, width),
        blocks,
        RMSNorm(f"{TEXT}.norm", width, eps),
        HeadMatrix({"language_model.lm_head.weight": vocab_size}, width),
        rope,
    )
    module_names = {
        "model.language_model.": f"{TEXT}.",
        "model.vision_model.": "vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    }

    def build_tower(options: ImageOptions, _: int | None) -> VisionTower:
        if options.areas:
            raise UnsupportedArgumentError(
                "mm_processor_kwargs limits an image's pixels, but this model's tiles have a "
                "fixed size. Leave it out."
            )
        return tower

    sees = any(isinstance(block.layer, ImageBranch) for block in blocks)  # unless it is cut short
    vision = Vision(build_tower, ("vision_model.", "multi_modal_projector.")) if sees else None
    return Blueprint(decoder, max_length, module_names, vision=vision, preprocessor=PREPROCESSOR)


def _vision_tower(config: Config, text_width: int) -> VisionTower:
    config.refuse_unless("hidden_act", "gelu", feature='vision activations other than "gelu"')
    config.refuse_unless("num_channels", 3, feature="images that aren't RGB")
    width = config.size("hidden_size", 1280)
    heads = config.size(("attention_heads", "num_attention_heads"), 16)
    head_size = divide(width, heads, "vision_config.hidden_size", "attention_heads")
    patch_size, tiles = config.size("patch_size", 14), config.size("max_num_tiles", 4)
    grids = [[rows, n] for rows in range(1, tiles + 1) for n in range(1, tiles // rows + 1)]
    config.refuse_unless("supported_aspect_ratios", grids, feature="a choice among the tile grids")

    layers = config.size("num_hidden_layers", 32)
    taps = _indices(config, "intermediate_layers_indices", [3, 7, 15, 23, 30])
    if not taps or max(taps) > layers:
        raise config_error(f"intermediate_layers_indices must name some of the {layers} layers")
    features = width * (1 + len(taps))
    if config.size("vision_output_dim", features) != features:
        raise config_error(f"vision_output_dim must be {features}, for {len(taps)} tapped layers")

    vision = VisionConfig(
        attention=AttentionConfig(width, heads, heads, head_size),
        mlp_width=config.size("intermediate_size", 5120),
        eps=config.number("norm_eps", 1e-5),
        local_layers=layers,
        global_layers=config.size("num_global_layers", 8),
        taps=taps,
        patch_size=patch_size,
        patches_across=divide(
            config.size("image_size", 448), patch_size, "image_size", "patch_size"
        ),
        max_tiles=tiles,
        grids=len(grids),
    )
    projector = Linear(features, {"multi_modal_projector": text_width}, bias=True)
    return VisionTower("vision_model", vision, projector)


def _indices(config: Config, key: str, default: list[int]) -> list[int]:
    return config.indices(key) if config.has(key) else default
