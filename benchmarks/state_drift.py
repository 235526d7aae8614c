"""How far a narrow recurrent state drifts from a float32 one over a long generation.

Each model is one random layer, with heads of the published sizes and an exact time constant. It
decodes the same tokens in bfloat16 with each state, and float32 throughout then scores them.
"""

import json
import logging
import math
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from safetensors.torch import save_file
from torch import Tensor

from stateline import LLM, SamplingParams

WIDTH, VOCAB_SIZE, HEADS, CONV_SIZE = 128, 512, 4, 4
SEQUENCES = 4
WINDOW = 250  # the tokens up to a position, over which its error is taken
SHARED = {"hidden_size": WIDTH, "vocab_size": VOCAB_SIZE, "num_hidden_layers": 1}

Checkpoint = tuple[dict, dict[str, Tensor]]


def matrix(*shape: int) -> Tensor:
    return torch.randn(shape) * shape[-1] ** -0.5


def embedding() -> Tensor:
    """Signs, which a norm leaves as they are. Channel 0 is always 1, and so can carry a bias."""
    signs = torch.randn(VOCAB_SIZE, WIDTH).sign()
    signs[:, 0] = 1
    return signs


def dt_bias(time_constant: int) -> float:
    """Makes dt = 1 / time_constant, given a projection that adds nothing to dt. A is -1."""
    return math.log(math.expm1(1 / time_constant))


def decay(mixer: str, time_constant: int) -> dict[str, Tensor]:
    biases = torch.full((HEADS,), dt_bias(time_constant))
    return {f"{mixer}.A_log": torch.zeros(HEADS), f"{mixer}.dt_bias": biases}


def mamba1(time_constant: int) -> Checkpoint:
    """Falcon-Mamba's state: 16 values to a channel."""
    config = {"model_type": "mamba", "state_size": 16, "time_step_rank": 8}
    mixer, inner = "backbone.layers.0.mixer", 2 * WIDTH
    return config | {"tie_word_embeddings": False}, {
        "backbone.embeddings.weight": embedding(),
        "backbone.layers.0.norm.weight": torch.ones(WIDTH),
        f"{mixer}.in_proj.weight": matrix(2 * inner, WIDTH),
        f"{mixer}.conv1d.weight": matrix(inner, 1, CONV_SIZE),
        f"{mixer}.conv1d.bias": torch.zeros(inner),
        # B and C are large, so that the state weighs as much in the output as D does.
        f"{mixer}.x_proj.weight": 8 * matrix(8 + 2 * 16, inner),
        f"{mixer}.dt_proj.weight": torch.zeros(inner, 8),
        f"{mixer}.dt_proj.bias": torch.full((inner,), dt_bias(time_constant)),
        f"{mixer}.A_log": torch.zeros(inner, 16),
        f"{mixer}.D": torch.ones(inner),
        f"{mixer}.out_proj.weight": matrix(WIDTH, inner),
        "backbone.norm_f.weight": torch.ones(WIDTH),
    }


def mamba2(time_constant: int) -> Checkpoint:
    """Codestral's heads: 64 by 128."""
    config = {"model_type": "mamba2", "num_heads": HEADS, "head_dim": 64, "n_groups": 1}
    mixer, inner = "backbone.layers.0.mixer", HEADS * 64
    channels = inner + 2 * 128
    in_proj = torch.cat([matrix(inner + channels, WIDTH), torch.zeros(HEADS, WIDTH)])
    return config | {"state_size": 128}, decay(mixer, time_constant) | {
        "backbone.embeddings.weight": embedding(),
        "backbone.layers.0.norm.weight": torch.ones(WIDTH),
        f"{mixer}.in_proj.weight": in_proj,
        f"{mixer}.conv1d.weight": matrix(channels, 1, CONV_SIZE),
        f"{mixer}.conv1d.bias": torch.zeros(channels),
        f"{mixer}.D": torch.ones(HEADS),
        f"{mixer}.norm.weight": torch.ones(inner),
        f"{mixer}.out_proj.weight": matrix(WIDTH, inner),
        "backbone.norm_f.weight": torch.ones(WIDTH),
    }


def delta_net(time_constant: int, beta: float) -> Checkpoint:
    """Qwen3.5's heads: 128 by 128. A write also erases, so a large `beta` shortens the memory."""
    config = {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"],
        "linear_num_key_heads": HEADS // 2,
        "linear_num_value_heads": HEADS,
        "intermediate_size": WIDTH,
    }
    layer, inner = "model.layers.0", HEADS * 128
    mixer, to_beta = f"{layer}.linear_attn", torch.zeros(HEADS, WIDTH)
    to_beta[:, 0] = math.log(beta / (1 - beta))
    return config, decay(mixer, time_constant) | {
        "model.embed_tokens.weight": embedding(),
        f"{layer}.input_layernorm.weight": torch.zeros(WIDTH),  # these norms add a one
        f"{mixer}.in_proj_qkv.weight": matrix(2 * inner, WIDTH),
        f"{mixer}.in_proj_z.weight": matrix(inner, WIDTH),
        f"{mixer}.in_proj_a.weight": torch.zeros(HEADS, WIDTH),
        f"{mixer}.in_proj_b.weight": to_beta,
        f"{mixer}.conv1d.weight": matrix(2 * inner, 1, CONV_SIZE),
        f"{mixer}.norm.weight": torch.ones(128),
        f"{mixer}.out_proj.weight": matrix(WIDTH, inner),
        f"{layer}.post_attention_layernorm.weight": torch.zeros(WIDTH),
        f"{layer}.mlp.gate_proj.weight": matrix(WIDTH, WIDTH),
        f"{layer}.mlp.up_proj.weight": matrix(WIDTH, WIDTH),
        f"{layer}.mlp.down_proj.weight": matrix(WIDTH, WIDTH),
        "model.norm.weight": torch.zeros(WIDTH),
    }


MODELS = {
    "Mamba-1": mamba1,
    "Mamba-2": mamba2,
    "Gated DeltaNet, β = 0.5": lambda time_constant: delta_net(time_constant, 0.5),
    "Gated DeltaNet, β = 0.01": lambda time_constant: delta_net(time_constant, 0.01),
}


def save(checkpoint: Checkpoint, folder: Path) -> None:
    config, tensors = checkpoint
    (folder / "config.json").write_text(json.dumps(SHARED | config))
    save_file(tensors | {"lm_head.weight": matrix(VOCAB_SIZE, WIDTH)}, folder / "model.safetensors")


def start(folder: Path, dtype: str, state_dtype: str, length: int) -> LLM:
    return LLM(
        folder,
        dtype=dtype,
        mamba_ssm_cache_dtype=state_dtype,
        skip_tokenizer_init=True,
        max_model_len=length + 2,
        max_num_seqs=SEQUENCES,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2**26,
    )


def decode(llm: LLM, length: int) -> tuple[list[list[int]], Tensor]:
    """At this temperature the seed alone picks the tokens. Log-probabilities ignore it."""
    params = [
        SamplingParams(temperature=1e6, seed=seed, max_tokens=length, ignore_eos=True, logprobs=0)
        for seed in range(SEQUENCES)
    ]
    results = llm.generate([{"prompt_token_ids": [0]}] * SEQUENCES, params, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    texts = [list(output.token_ids) for output in outputs]
    return texts, chosen(texts, [output.logprobs for output in outputs])


def score(llm: LLM, texts: list[list[int]]) -> Tensor:
    prompts = [{"prompt_token_ids": [0, *text]} for text in texts]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return chosen(texts, [result.prompt_logprobs[1:] for result in results])


def chosen(texts: list[list[int]], logprobs: list) -> Tensor:
    return torch.tensor(
        [
            [entries[token].logprob for token, entries in zip(text, row, strict=True)]
            for text, row in zip(texts, logprobs, strict=True)
        ]
    )


class Errors(NamedTuple):
    """Root mean squares of differences in log-probabilities, at each position asked for."""

    default: list[float]  # the default state, against a float32 one
    bfloat16: list[float]  # a bfloat16 state, likewise
    noise: list[float]  # what bfloat16 costs anyway: a float32 state, against float32 throughout
    int8: list[float] | None  # an int8 state against a float32 one, if that was asked for


def measure(
    model: str, time_constant: int, positions: Sequence[int], seed: int = 0, int8: bool = False
) -> Errors:
    torch.manual_seed(seed)
    length = max(positions)
    with tempfile.TemporaryDirectory() as name:
        save(MODELS[model](time_constant), folder := Path(name))
        texts, (default, bfloat16, wide, *narrow) = zip(
            *(
                decode(start(folder, "bfloat16", state, length), length)
                for state in ("auto", "bfloat16", "float32", *["int8"] * int8)
            ),
            strict=True,
        )
        if any(each != texts[0] for each in texts):
            raise RuntimeError("The states decoded different tokens, so they can't be compared.")
        exact = score(start(folder, "float32", "float32", length), texts[0])

    def rms(errors: Tensor) -> list[float]:
        return [errors[:, end - WINDOW : end].square().mean().sqrt().item() for end in positions]

    drifts = rms(default - wide), rms(bfloat16 - wide)
    return Errors(*drifts, rms(wide - exact), rms(narrow[0] - wide) if int8 else None)


def row(name: str, time_constant: int, drift: list[float], noise: float) -> str:
    errors = " | ".join(f"{error:.4f}" for error in (*drift, noise))
    return f"| {name} | {time_constant:,} | {errors} | {drift[-1] / noise:.1f} |"


def main(
    time_constant: Annotated[list[int], typer.Option(help="In tokens.")] = (1000, 10000),
    position: Annotated[list[int], typer.Option(min=WINDOW)] = (500, 2000, 8000),
    seed: int = 0,
) -> None:
    """Print a table of root-mean-square errors in the generated tokens' log-probabilities."""
    logging.getLogger("stateline").setLevel(logging.WARNING)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    drifts = " | ".join(f"Drift at {end:,}" for end in position)
    print(
        f"| Model | Time constant | {drifts} | Noise at {position[-1]:,} | Drift / noise "
        "| With a bfloat16 state |"
    )
    print("|---|" + "--:|" * (len(position) + 4))
    for name, constant in product(MODELS, time_constant):
        errors = measure(name, constant, position, seed, int8=name != "Mamba-1")
        noise = errors.noise[-1]
        print(row(name, constant, errors.default, noise), f"{errors.bfloat16[-1] / noise:.1f} |")
        if errors.int8:
            print(row(f"{name}, int8", constant, errors.int8, noise), "|")


if __name__ == "__main__":
    typer.run(main)
