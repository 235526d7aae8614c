"""The parts that several architectures describe with the same config keys."""

from stateline.layers.attention import AttentionConfig
from stateline.layers.weight import Weight
from stateline.models.config import Config, config_error, divide
from stateline.models.model import HEAD


def embedding_and_head(name: str, vocab_size: int, width: int, tied: bool) -> tuple[Weight, Weight]:
    embedding = Weight({f"{name}.weight": vocab_size}, width)
    return embedding, embedding if tied else Weight({HEAD: vocab_size}, width)


def require_silu(config: Config) -> None:
    config.refuse_unless("hidden_act", "silu", "swish", feature='activations other than "silu"')


def read_attention(config: Config, width: int, default_kv_heads: int | None) -> AttentionConfig:
    """Without `default_kv_heads`, or with a null in the config, no KV head is shared."""
    config.refuse_unless("is_causal", True, feature="bidirectional attention")
    if config.flag("use_sliding_window", True):
        config.refuse_unless("sliding_window", feature="sliding-window attention")

    heads = config.size("num_attention_heads", 32)
    if default_kv_heads is None or "num_key_value_heads" in config.stored:
        default_kv_heads = heads
    kv_heads = config.size("num_key_value_heads", default_kv_heads)
    divide(heads, kv_heads, "num_attention_heads", "num_key_value_heads")
    if config.has("head_dim"):
        head_size = config.size("head_dim")
    else:
        head_size = divide(width, heads, "hidden_size", "num_attention_heads")
    return AttentionConfig(width, heads, kv_heads, head_size, config.flag("attention_bias", False))


def check_mamba_width(inner: int, heads: int, head_size: int) -> None:
    if heads * head_size != inner:
        raise config_error(
            f"{heads} Mamba heads of size {head_size} don't add up to hidden_size times the "
            f"expansion factor ({inner})"
        )
