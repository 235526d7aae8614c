"""Random draft heads for the tiny checkpoints, and their oracle.

A head's layer is written by transformers as a model of one layer, which then runs it.
"""

import json
import shutil
from copy import deepcopy
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.checkpoints import COMMON, edit_config, write_model
from tests.families.delta_net import write_qwen
from tests.families.dense import CONFIGS

KINDS_WITH_A_HEAD = ("qwen3_5", "qwen3_5_images", "qwen3_5_moe_images", "qwen3_next", "nemotron_h")
LAYER = "layer"  # the subfolder that holds the head's layer as a model
WIDTH = COMMON["hidden_size"]
# The two norms, the projection and the final norm.
QWEN = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
NEMOTRON = (
    *(f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")),
    "mtp.layers.1.final_layernorm",
)


def mtp(drafts=3, **options):
    return {"method": "mtp", "num_speculative_tokens": drafts, "adaptive": False, **options}


def with_draft_head(source, folder, repeats=()):
    """Copy a checkpoint, and add a head. After a token in `repeats`, it drafts that token again."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config, tensors = _config(folder), load_file(folder / "model.safetensors")
    kind, offset = config["model_type"], _norm_offset(folder)
    if kind == "nemotron_h":
        write_model(kind, folder / LAYER, **CONFIGS[kind] | {"hybrid_override_pattern": "*E"})
        edit_config(folder, num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E")
    else:
        layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        text = deepcopy(config.get("text_config", config))
        layer |= {
            key: text[key] for key in text.keys() & {"rope_parameters", "num_experts_per_tok"}
        }
        write_qwen(kind, folder / LAYER, **layer)
        if "text_config" in config:
            edit_config(folder, text_config=config["text_config"] | {"mtp_num_hidden_layers": 1})

    *norms, project, final_norm = (f"{name}.weight" for name in _names(folder))
    for name, tensor in load_file(folder / LAYER / "model.safetensors").items():
        if ".layers." in name:
            tensors["mtp.layers." + name.partition(".layers.")[2]] = tensor
        elif name.endswith(("model.norm.weight", "norm_f.weight")):
            tensors[final_norm] = tensor
    generator = torch.Generator().manual_seed(1)
    tensors |= {name: torch.rand(WIDTH, generator=generator) + 0.5 - offset for name in norms}
    tensors[project] = torch.randn(WIDTH, 2 * WIDTH, generator=generator) / (2 * WIDTH) ** 0.5
    if repeats:
        embedding = next(it for name, it in tensors.items() if ".embed" in name and it.dim() == 2)
        inputs = F.rms_norm(embedding[repeats], [WIDTH], tensors[norms[0]] + offset)
        outputs = tensors.get("lm_head.weight", embedding)[repeats]
        tensors[project][:, :WIDTH] += 50 * (inputs.pinverse() @ outputs).T
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class PlainHead:
    """A checkpoint's head in transformers' layers, with no cache."""

    def __init__(self, folder):
        self.model, self.layer = _load(folder), _load(folder / LAYER)
        tensors, offset = load_file(folder / "model.safetensors"), _norm_offset(folder)
        *norms, self.project, _ = (tensors[f"{name}.weight"] for name in _names(folder))
        self.scales, self.eps = [it + offset for it in norms], 1e-6 if offset else 1e-5
        self.logits = self.model.lm_head

    def trunk(self, token_ids):
        return self.model.base_model(token_ids, use_cache=False).last_hidden_state

    def draft(self, hidden, next_ids):
        both = zip((self.embed(next_ids), hidden), self.scales, strict=True)
        normed = [F.rms_norm(x, [WIDTH], scale, self.eps) for x, scale in both]
        joined = F.linear(torch.cat(normed, -1), self.project)
        return self.run_layer(joined)

    def embed(self, next_ids):
        return self.model.get_input_embeddings()(next_ids)

    def run_layer(self, joined):
        return self.layer.base_model(inputs_embeds=joined, use_cache=False).last_hidden_state


@torch.no_grad()
def assert_drafts_match(head, recorded, depth=3, tie=1e-3):
    """Each draft is the plain head's best token, ties aside."""
    assert any(len(drafts) == depth for _, drafts, *_ in recorded)
    hidden, known = None, []
    # In this order, a prefix follows its longer forms.
    for token_ids, drafts, *_ in sorted(recorded, key=lambda it: it[0], reverse=True):
        if token_ids != known[: len(token_ids)]:
            hidden, known = head.trunk(torch.tensor([token_ids])), token_ids
        previous = hidden[:, : len(token_ids) - 1]
        for made, draft in enumerate(drafts):
            predicted = head.draft(previous, torch.tensor([token_ids[1:] + drafts[:made]]))[:, -1:]
            logits = head.logits(predicted)[0, 0]
            assert logits.max() - logits[draft] < tie, f"draft {made} at {len(token_ids)} is wrong"
            previous = torch.cat((previous, predicted), 1)


@cache
def _load(folder):
    nested = "text_config" in _config(folder)
    maker = AutoModelForImageTextToText if nested else AutoModelForCausalLM
    return maker.from_pretrained(folder, dtype=torch.float32).eval()


def _config(folder):
    return json.loads((folder / "config.json").read_text())


def _names(folder):
    return NEMOTRON if _config(folder)["model_type"] == "nemotron_h" else QWEN


def _norm_offset(folder):
    return float(_names(folder) is QWEN)
