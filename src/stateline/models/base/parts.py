"""The parts that several architectures describe with the same config keys."""

import math
from collections.abc import Callable, Collection, Sequence

from stateline.config.hf_config import Config, Key, config_error, divide
from stateline.layers.attention import AttentionConfig
from stateline.layers.experts import ExpertNames, Routing
from stateline.layers.mamba2 import Mamba2Config
from stateline.layers.matrix import HeadMatrix
from stateline.layers.weight import Weight
from stateline.models.base.model import HEAD
from stateline.models.base.window_config import FULL, read_window_of_every_layer

LINEAR = "linear_attention"  # in `layer_types`
# transformers saves these names for the kinds of layer that published configs call otherwise.
SAVED_KINDS = {LINEAR: "mamba", FULL: "attention"}


def embedding_and_head(name: str, vocab_size: int, width: int, tied: bool) -> tuple[Weight, Weight]:
    """Declare the embedding and the LM head, which are one weight if they are `tied`."""
    embedding = Weight({f"{name}.weight": vocab_size}, width)
    return embedding, embedding if tied else HeadMatrix({HEAD: vocab_size}, width)


def require_silu(config: Config) -> None:
    config.refuse_unless("hidden_act", "silu", "swish", feature='activations other than "silu"')


def read_attention(
    config: Config,
    width: int,
    default_kv_heads: int | None,
    *,
    default_heads: int = 32,
    default_head_size: int | None = None,
    head_size_key: Key = "head_dim",
    with_window: bool = True,
) -> AttentionConfig:
    """Read attention's sizes under transformers' usual keys.

    Without `default_kv_heads`, or with a null in the config, each query head has its own KV head.
    A model whose layers differ in their sliding windows reads those itself, and not `with_window`.
    """
    config.refuse_unless("is_causal", True, feature="bidirectional attention")
    config.refuse_unless("dual_chunk_attention_config", feature="dual chunk attention")
    heads = config.size("num_attention_heads", default_heads)
    if default_kv_heads is None or "num_key_value_heads" in config.stored:
        default_kv_heads = heads
    kv_heads = config.size("num_key_value_heads", default_kv_heads)
    divide(heads, kv_heads, "num_attention_heads", "num_key_value_heads")
    if default_head_size or config.has(head_size_key):
        head_size = config.size(head_size_key, default_head_size)
    else:
        head_size = divide(width, heads, "hidden_size", "num_attention_heads")
    bias = config.flag("attention_bias", False)
    window = read_window_of_every_layer(config) if with_window else None
    return AttentionConfig(width, heads, kv_heads, head_size, bias, window=window)


def check_mamba_width(inner: int, heads: int, head_size: int) -> None:
    if heads * head_size != inner:
        raise config_error(
            f"{heads} Mamba heads of size {head_size} don't add up to hidden_size times the "
            f"expansion factor ({inner})"
        )


def read_mamba2(config: Config, width: int, eps: float, inner: int | None = None) -> Mamba2Config:
    """Read Mamba-2's sizes under IBM's keys, as Bamba, Granite and Falcon-H1 have them."""
    inner = inner or config.size("mamba_expand", 2) * width
    heads, groups = config.size("mamba_n_heads", 128), config.size("mamba_n_groups", 1)
    divide(heads, groups, "mamba_n_heads", "mamba_n_groups")
    head_size = divide(inner, heads, "mamba_expand * hidden_size", "mamba_n_heads")
    if config.get("mamba_d_head") != "auto":
        check_mamba_width(inner, heads, config.size("mamba_d_head", head_size))
    return Mamba2Config(
        width=width,
        heads=heads,
        head_size=head_size,
        state_size=config.size("mamba_d_state", 256),
        groups=groups,
        conv_size=config.size("mamba_d_conv", 4),
        eps=eps,
        conv_bias=config.flag("mamba_conv_bias", True),
        proj_bias=config.flag("mamba_proj_bias", False),
        dt_limits=config.interval("time_step_limit", (0.0, math.inf)),
    )


def read_top_k(config: Config, default: int, experts: int, experts_key: str) -> int:
    """Read how many of its `experts` a router chooses for each token."""
    chosen = config.size("num_experts_per_tok", default)
    if chosen > experts:
        raise config_error(f"num_experts_per_tok ({chosen}) is above {experts_key} ({experts})")
    return chosen


def check_routing(
    routing: Routing, count: int, count_key: str, groups_key: str, chosen_key: str
) -> None:
    """Check that grouped routing can choose among `count` experts. The keys are for errors."""
    group_size = divide(count, routing.groups, count_key, groups_key)
    if routing.chosen_groups > routing.groups:
        raise config_error(
            f"topk_group ({routing.chosen_groups}) is above {groups_key} ({routing.groups})"
        )
    if routing.groups > 1 and group_size < 2:
        raise config_error(
            f"{groups_key} ({routing.groups}) leaves fewer than two experts to a group"
        )
    if routing.chosen > (available := routing.chosen_groups * group_size):
        raise config_error(
            f"{chosen_key} ({routing.chosen}) is above the {available} experts that a "
            "token can choose from"
        )


def has_experts(config: Config, index: int) -> bool:
    """Whether a layer of one of Qwen's models with experts has them, and not a dense MLP."""
    step, dense_layers = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    return (index + 1) % step == 0 and index not in dense_layers


def stacks_of(names: ExpertNames) -> dict[str, Sequence[str]]:
    """A blueprint's `stacked`, for the two tensors in which transformers holds the experts."""
    up = "experts.gate_up_proj" if len(names.up) > 1 else "experts.up_proj"
    return {up: names.up, "experts.down_proj": [names.down]}


def read_layer_kinds(
    config: Config, key: Key, known: Collection[str], default: Sequence[str]
) -> list[str]:
    """Read the kind of each of a Mamba hybrid's layers, as published configs name it."""
    name = key if isinstance(key, str) else key[0]
    kinds = [SAVED_KINDS.get(kind, kind) for kind in config.names(key) or default]
    if unknown := [kind for kind in kinds if kind not in known]:
        raise config_error(f'{name} holds "{unknown[0]}", but a layer is {" or ".join(known)}')
    return first_layers(config, kinds, name)


def read_layer_types(
    config: Config, known: Sequence[str], default_count: int, default: Callable[[int], str] | None
) -> list[str]:
    """Read `layer_types`. If there are none, `default` gives the type of the layer at an index."""
    if not (kinds := config.names("layer_types")):
        if default is None:
            raise config_error("layer_types is missing, but must list the layers")
        return list(map(default, range(config.size("num_hidden_layers", default_count))))
    if unknown := [kind for kind in kinds if kind not in known]:
        raise config_error(f'layer_types holds "{unknown[0]}", but a layer is {" or ".join(known)}')
    return first_layers(config, kinds, "layer_types")


def full_attention_every(interval: int) -> Callable[[int], str]:
    """A default for `read_layer_types`: each run of `interval` layers ends with full attention."""
    return lambda index: LINEAR if (index + 1) % interval else FULL


def first_layers(config: Config, kinds: list[str], name: str) -> list[str]:
    """Keep the first `num_hidden_layers` of `kinds`, so that hf_overrides can cut a model short."""
    count = config.size("num_hidden_layers", len(kinds))
    if count > len(kinds):
        raise config_error(f"num_hidden_layers is {count}, but {name} has only {len(kinds)} layers")
    return kinds[:count]
