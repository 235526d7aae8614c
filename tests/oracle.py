"""The reference for every model: transformers' uncached float32 forward pass, corrected."""

import json
from collections.abc import Sequence
from functools import lru_cache
from math import inf
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from stateline.tools.verify.corrections import apply_ignored_windows
from tests.checkpoints import TWIN


class GroupedGatedNorm(nn.Module):
    """Mamba-2's output norm as its authors define it: each group of channels by itself."""

    def __init__(self, weight: nn.Parameter, groups: int, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self.groups = groups
        self.variance_epsilon = eps

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        gated = x.float() * nn.functional.silu(gate.float())
        return self.weight * self.normalise(gated).to(x.dtype)

    def normalise(self, x: Tensor) -> Tensor:
        grouped = x.unflatten(-1, (self.groups, -1))
        return nn.functional.rms_norm(
            grouped, grouped.shape[-1:], eps=self.variance_epsilon
        ).flatten(-2)


def apply_corrections(model: nn.Module) -> nn.Module:
    """Corrects a transformers model in place, on any device and in any dtype.

    transformers 5.17 takes the gated norm over the full width, whatever the number of groups.
    Zamba2's prefill floors dt at `time_step_min`, as Nemotron-H's does in 5.17.
    """
    for mixer in mamba2_mixers(model):
        if model.config.model_type in ("zamba2", "nemotron_h"):
            mixer.time_step_limit = getattr(model.config, "time_step_limit", None) or (0.0, inf)
        norm = mixer.norm
        mixer.norm = GroupedGatedNorm(norm.weight, mixer.n_groups, norm.variance_epsilon)
    return model


def mamba2_mixers(model: nn.Module) -> list[nn.Module]:
    if model.config.model_type == "falcon_h1":  # whose norm takes each group by itself already
        return []
    return [module for module in model.modules() if hasattr(module, "n_groups")]


def load_oracle(folder_or_hub_name: str | Path) -> nn.Module:
    twin = Path(folder_or_hub_name) / TWIN
    source = twin if twin.is_dir() else folder_or_hub_name
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], "transformers left some of the oracle's weights random"
    if (config := Path(source) / "config.json").is_file():
        apply_ignored_windows(model, json.loads(config.read_text()))
    return apply_corrections(model).eval()


@torch.no_grad()
def forward_logprobs(model: nn.Module, token_ids: Sequence[int]) -> Tensor:
    """Row i holds the log-probabilities of the token after `token_ids[i]`."""
    tokens = torch.tensor([list(token_ids)], device=model.device)
    return model(tokens, use_cache=False).logits[0].float().log_softmax(-1)


_cached_oracle = lru_cache(maxsize=32)(load_oracle)


def oracle_logprobs(folder_or_hub_name: str | Path, token_ids: Sequence[int]) -> Tensor:
    """`forward_logprobs` of a checkpoint, on the CPU. A folder must not change between calls."""
    return forward_logprobs(_cached_oracle(str(folder_or_hub_name)), token_ids)
