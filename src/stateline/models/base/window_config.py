"""Reads the size of a sliding window, and which layers have it."""

from dataclasses import replace

from stateline.config.hf_config import Config, config_error
from stateline.layers.attention import AttentionConfig

FULL, SLIDING = "full_attention", "sliding_attention"  # in `layer_types`


def read_window(config: Config, default: int = 0, *, needs_switch: bool = False) -> int | None:
    """Read how many keys a token sees. An absent key means `default`, but null or 0 means all."""
    size = 0 if config.is_null("sliding_window") else config.count("sliding_window", default)
    return size if size and config.flag("use_sliding_window", not needs_switch) else None


def read_window_of_every_layer(config: Config) -> int | None:
    """Read the window of a model whose attention layers are all alike."""
    kinds, window = config.names("layer_types"), read_window(config)
    if window and FULL in kinds and SLIDING in kinds:
        raise config_error(f"layer_types mixes {FULL} and {SLIDING}, which this model can't do")
    return None if FULL in kinds else window


def attention_of_kind(attention: AttentionConfig, kind: str, window: int | None) -> AttentionConfig:
    if kind == SLIDING and not window:
        raise config_error(
            f"layer_types holds {SLIDING}, but sliding_window is unset or use_sliding_window is off"
        )
    return replace(attention, window=window if kind == SLIDING else None)
