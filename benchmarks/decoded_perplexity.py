"""What FP8 KV and an int8 state do to perplexity, when every token goes through a decode step.

Scoring a prompt at once would round the state only at its end. Here the engine generates, and its
sampler is made to pick the text's next token, so the state is rounded at every fold.
"""

import logging
import math
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from stateline import LLM, SamplingParams

SETTINGS = {
    "default": {},
    "fp8": {"kv_cache_dtype": "fp8"},
    "int8": {"mamba_ssm_cache_dtype": "int8"},
    "both": {"kv_cache_dtype": "fp8", "mamba_ssm_cache_dtype": "int8"},
}


def perplexity(model: str | Path, text: str, passages: int, length: int, **arguments: Any) -> float:
    """Over the text's first `passages`, of `length` tokens each. Each follows a line break."""
    llm = LLM(
        model,
        max_num_seqs=passages,
        max_model_len=length + 1,
        enable_prefix_caching=False,
        **arguments,
    )
    encode = llm.get_tokenizer().backend_tokenizer.encode
    token_ids = encode(text).ids[: passages * length]
    if len(token_ids) < passages * length:
        raise typer.BadParameter(f"The text has only {len(token_ids):,} tokens.")
    wanted = torch.tensor(token_ids, device=llm.facts.device).view(passages, length)
    kernels = llm._engine.client.core.executor.worker.runner.forward.kernels
    sample = kernels.sample

    def sample_the_text(logits: Tensor, rows: Tensor, sampling: Any, progress: Any) -> Tensor:
        next_ids = wanted[rows, (progress.lengths[rows] - 1).clamp(max=length - 1)]
        certain = torch.zeros_like(logits).scatter_(1, next_ids[:, None], 1)
        return sample(certain, rows, sampling, progress)

    kernels.sample = sample_the_text
    prompts = [{"prompt_token_ids": encode("\n").ids[-1:]}] * passages
    params = SamplingParams(
        temperature=0, max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False
    )
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
    if sorted(output.token_ids for output in outputs) != sorted(wanted.tolist()):
        raise RuntimeError("The engine decoded other tokens than the text's.")
    return math.exp(-sum(output.cumulative_logprob for output in outputs) / len(token_ids))


def main(
    model: str,
    text: Annotated[Path, typer.Argument(help="A file of text to score.")],
    setting: Annotated[list[str], typer.Option(help="fp8, int8 or both.")] = ("fp8", "int8"),
    passages: int = 8,
    length: int = 2048,
    dtype: str = "auto",
) -> None:
    """Print the perplexity with the default dtypes, and with each setting."""
    logging.getLogger("stateline").setLevel(logging.WARNING)
    found = {}
    for name in ("default", *setting):
        arguments = {"dtype": dtype, **SETTINGS[name]}
        found[name] = perplexity(model, text.read_text(), passages, length, **arguments)
        print(f"{name:8}{found[name]:9.4f}{found[name] / found['default'] - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
