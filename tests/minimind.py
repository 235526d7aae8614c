"""MiniMind's hybrid, which transformers lacks: a checkpoint writer, and an oracle.

The oracle follows the authors' vLLM plugin in float64, and shares no code with Stateline.
"""

import json
import math
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from tests.checkpoints import COMMON

CONFIG = {
    **COMMON,
    "architectures": ["MiniMindForCausalLM"],
    "model_type": "minimind",
    "num_hidden_layers": 3,
    "layer_types": ["linear", "full", "linear"],
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}


def write_minimind(folder, **changes):
    """A tied embedding is stored under the head's name alone, as the authors' export may do."""
    config, generator = CONFIG | changes, torch.Generator().manual_seed(0)
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    shapes = {"lm_head.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"]
    for index, kind in enumerate(config["layer_types"]):
        layer = {
            "input_layernorm.weight": (width,),
            "self_attn.q_proj.weight": (heads * size, width),
            "self_attn.k_proj.weight": (kv_heads * size, width),
            "self_attn.v_proj.weight": (kv_heads * size, width),
            "self_attn.q_norm.weight": (size,),
            "self_attn.k_norm.weight": (size,),
            "self_attn.o_proj.weight": (width, heads * size),
            "post_attention_layernorm.weight": (width,),
            "mlp.gate_proj.weight": (inner, width),
            "mlp.up_proj.weight": (inner, width),
            "mlp.down_proj.weight": (width, inner),
        }
        if kind == "linear":
            layer |= {
                "self_attn.beta_proj.weight": (heads, width),
                "self_attn.decay_proj.weight": (heads, width),
                "self_attn.decay_bias": (heads,),
                "self_attn.out_norm.weight": (size,),
            }
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    def draw(name, shape):
        if len(shape) == 2:
            return torch.randn(shape, generator=generator) / shape[1] ** 0.5
        bounds = (-5, -2) if name.endswith("decay_bias") else (0.5, 1.5)
        return torch.empty(shape).uniform_(*bounds, generator=generator)

    save_file({name: draw(name, of) for name, of in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def minimind_logprobs(folder, token_ids):
    """Row i holds the log-probabilities of the token after `token_ids[i]`."""
    return _oracle_of(folder).logprobs(token_ids)


class Oracle:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors")
        self.weights = {name: tensor.double() for name, tensor in stored.items()}

    def logprobs(self, token_ids):
        embedding = self.weights.get("model.embed_tokens.weight", self.weights["lm_head.weight"])
        x = embedding[list(token_ids)]
        for index, kind in enumerate(self.config["layer_types"]):
            name = f"model.layers.{index}"
            x = x + self.mix(f"{name}.self_attn", kind, self.norm(f"{name}.input_layernorm", x))
            normed = self.norm(f"{name}.post_attention_layernorm", x)
            gate, up = (self.project(f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            x = x + self.project(f"{name}.mlp.down_proj", F.silu(gate) * up)
        return self.project("lm_head", self.norm("model.norm", x)).log_softmax(-1)

    def mix(self, name, kind, x):
        size = self.config["head_dim"]
        q, k, v = (self.project(f"{name}.{p}_proj", x).view(len(x), -1, size) for p in "qkv")
        q, k = (self.rotate(self.norm(f"{name}.{p}_norm", of)) for p, of in (("q", q), ("k", k)))
        k, v = (of.repeat_interleave(q.shape[1] // of.shape[1], dim=1) for of in (k, v))
        y = self.delta_rule(name, x, q, k, v) if kind == "linear" else self.attend(q, k, v)
        return self.project(f"{name}.o_proj", y.flatten(1))

    def attend(self, q, k, v):
        outputs = []
        for t, query in enumerate(q / q.shape[2] ** 0.5):
            shares = (k[: t + 1] * query).sum(-1, keepdim=True).softmax(0)
            outputs.append((shares * v[: t + 1]).sum(0))
        return torch.stack(outputs)

    def delta_rule(self, name, x, q, k, v):
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        beta = self.project(f"{name}.beta_proj", x).sigmoid()
        rate = F.softplus(
            self.project(f"{name}.decay_proj", x) + self.weights[f"{name}.decay_bias"]
        )
        _, heads, size = q.shape
        state, outputs = q.new_zeros(heads, size, size), []  # [head, key channel, value channel]
        for t in range(len(x)):
            state = state * torch.exp(-rate[t])[:, None, None]
            error = v[t] - (state * k[t, :, :, None]).sum(1)
            state = state + beta[t, :, None, None] * k[t, :, :, None] * error[:, None, :]
            outputs.append((state * q[t, :, :, None]).sum(1) / size**0.5)
        return self.norm(f"{name}.out_norm", torch.stack(outputs))

    def rotate(self, x):
        size, theta, yarn = x.shape[2], self.config["rope_theta"], self.config["rope_scaling"]
        pair = torch.arange(size // 2, dtype=torch.float64)
        speed, length = theta ** (-2 * pair / size), 1
        if yarn is not None:
            trained = yarn.get("original_max_position_embeddings", 2048)
            fast, slow = (
                size / 2 * math.log(trained / (2 * math.pi * turns)) / math.log(theta)
                for turns in (yarn.get("beta_fast", 32), yarn.get("beta_slow", 1))
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), size // 2 - 1)
            slowed = ((pair - low) / max(high - low, 0.001)).clamp(0, 1)
            speed = speed.lerp(speed / yarn.get("factor", 16), slowed)
            length = yarn.get("attention_factor", 1)
        turn = length * torch.exp(1j * torch.arange(len(x))[:, None, None] * speed)
        turned = torch.complex(*x.chunk(2, dim=-1)) * turn
        return torch.cat((turned.real, turned.imag), dim=-1)

    def project(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        size = (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()
        return x / size * self.weights[f"{name}.weight"]


_oracle_of = cache(Oracle)
