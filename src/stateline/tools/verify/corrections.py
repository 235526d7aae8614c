"""Where transformers departs from a model's authors, and how it is brought back to them.

Each function returns a sentence for every correction that it made.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from stateline.config.hf_config import Config
from stateline.models.olmo_hybrid import has_rope
from stateline.tools.verify.reference import IncomparableError

_SCAN_CHUNK = 32  # it changes no result, and transformers' scan needs memory by its square
_OBEY_WINDOWS = ("lfm3", "ministral", "mistral", "qwen2", "qwen3", "qwen3_moe")
_NEMO_SHARES = ("rope_percent", "rope_percentage", "rotary_percent", "rotary_percentage")


class GroupedGatedNorm(nn.Module):
    """Mamba-2's gated RMSNorm, applied to each group separately."""

    def __init__(self, original: Any, groups: int) -> None:
        super().__init__()
        self.weight = original.weight
        self.variance_epsilon = original.variance_epsilon
        self.groups = groups

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        grouped = (x.float() * F.silu(gate.float())).unflatten(-1, (self.groups, -1))
        normed = F.rms_norm(grouped, grouped.shape[-1:], eps=self.variance_epsilon)
        return self.weight * normed.flatten(-2).to(self.weight.dtype)


def correct_config(config: Any, stored: Mapping[str, Any]) -> list[str]:
    """Correct transformers' `config` in place, given the `stored` config.json."""
    made = []
    if config.model_type == "zamba2" and config.use_long_context and config.use_mem_rope:
        size = config.attention_head_dim
        config.rope_parameters["rope_theta"] *= 8 ** (size / (size - 2))
        made.append("use_long_context raises RoPE's base, as in Zyphra's code.")
    if config.model_type == "nemotron":
        if stored.get("kv_channels") and not stored.get("head_dim"):
            config.head_dim = stored["kv_channels"]
            made.append("kv_channels is read as the head size.")
        shares = [key for key in _NEMO_SHARES if stored.get(key)]
        spelt_out = {**stored, **(stored.get("rope_parameters") or {})}.get("partial_rotary_factor")
        if shares and not spelt_out:
            config.rope_parameters["partial_rotary_factor"] = stored[shares[0]]
            made.append(f"{shares[0]} is read as the share of a head that RoPE rotates.")
    if config.model_type == "olmo_hybrid" and not has_rope(Config(stored, {})):
        if config.rope_parameters["rope_theta"]:
            made.append("A null rope_parameters means no RoPE, as transformers' model says of it.")
        config.rope_parameters["rope_theta"] = None
    if config.model_type == "ministral" and not config.head_dim:  # it has no default there
        config.head_dim = config.hidden_size // config.num_attention_heads
    if config.model_type == "mllama":
        vision = config.vision_config
        if 0 in vision.intermediate_layers_indices:
            raise IncomparableError("transformers can't tap the input of the first vision layer.")
        vision.intermediate_layers_indices = [at - 1 for at in vision.intermediate_layers_indices]
        made.append("The vision tower's intermediate layers give their inputs, as in Meta's code.")
    return made


def correct_model(model: Any, stored: Mapping[str, Any]) -> list[str]:
    made, model_type = [], model.config.model_type
    mixers = [module for module in model.modules() if hasattr(module, "n_groups")]
    for mixer in mixers:
        mixer.chunk_size = _SCAN_CHUNK
    if model_type in ("zamba2", "nemotron_h") and mixers:
        for mixer in mixers:
            mixer.time_step_limit = getattr(model.config, "time_step_limit", None) or (0, math.inf)
        made.append("Mamba-2's dt has no floor at time_step_min, as in the authors' code.")
    elif model_type != "falcon_h1" and any(mixer.n_groups > 1 for mixer in mixers):
        for mixer in mixers:
            mixer.norm = GroupedGatedNorm(mixer.norm, mixer.n_groups)
        made.append("Mamba-2's gated norm takes each group by itself, as in the authors' code.")
    if model_type == "mllama":
        for layer in model.modules():
            if hasattr(layer, "cross_attn"):
                _silence_tokens_that_see_nothing(layer)
        made.append("A token that sees no image gets nothing from cross layers, as in Meta's code.")
    if apply_ignored_windows(model, stored):
        made.append("Attention keeps to the config's sliding_window, as in vLLM.")
    return made


def apply_ignored_windows(model: Any, stored: Mapping[str, Any]) -> bool:
    """Mask attention in a model whose code ignores `sliding_window`. Return whether it did."""
    stored = stored.get("text_config") or stored
    window, kinds = stored.get("sliding_window"), stored.get("layer_types") or []
    switched_off = stored.get("use_sliding_window") is False
    if not window or switched_off or model.config.model_type in _OBEY_WINDOWS:
        return False

    def mask(_: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, Any]:
        x = given[0] if given else named["hidden_states"]
        unseen = x.new_full((1, 1, x.shape[1], x.shape[1]), -math.inf)
        return given, named | {"attention_mask": unseen.triu(1) + unseen.tril(-window)}

    layers = [
        layer
        for name, layer in model.named_modules()
        if hasattr(layer, "k_proj")
        and not any(part in name for part in ("vision", "cross", "linear"))
        if "full_attention" not in kinds or kinds[layer.layer_idx] == "sliding_attention"
    ]
    for layer in layers:
        layer.register_forward_pre_hook(mask, with_kwargs=True)
    return bool(layers)


def _silence_tokens_that_see_nothing(layer: Any) -> None:
    sees: list[Tensor] = []

    def note(_: nn.Module, __: object, named: dict[str, Any]) -> None:
        sees[:] = [named["full_text_row_masked_out_mask"][:, 0]]

    layer.register_forward_pre_hook(note, with_kwargs=True)
    layer.cross_attn.register_forward_hook(lambda _, __, out: (out[0] * sees[0], *out[1:]))
