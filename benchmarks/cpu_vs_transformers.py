"""Time Stateline beside transformers' `generate` on the CPU, in one process and one dtype.

    python benchmarks/cpu_vs_transformers.py [--models smollm2 mamba2] [--repeats 3]

Both decode greedily from the same random token ids, with the same weights and threads. The runs
alternate, so that a change in the machine's load hits both. transformers must pad a batch, so it
is timed in one batch and in smaller batches of similar lengths, and the faster way counts.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from rich.console import Console
from rich.table import Table

from stateline import LLM, SamplingParams

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAMBA2_130M = {
    "hidden_size": 768,
    "num_hidden_layers": 24,
    "num_heads": 24,
    "head_dim": 64,
    "state_size": 128,
    "n_groups": 1,
    "vocab_size": 50288,
    "tie_word_embeddings": True,
    # The result doesn't depend on it, and transformers' CPU scan is slower at the usual 256.
    "chunk_size": 32,
}


class Request(NamedTuple):
    prompt: list[int]
    output_length: int


def make_workloads(vocab_size: int, batch: int, length: int) -> dict[str, list[Request]]:
    rng = random.Random(0)

    def request(prompt_length: int, output_length: int) -> Request:
        return Request(rng.choices(range(vocab_size), k=prompt_length), output_length)

    mixed = [
        request(rng.randint(length // 4, 4 * length), rng.randint(length // 4, 2 * length))
        for _ in range(batch)
    ]
    return {"one request": [request(length, length)], f"{batch} of mixed lengths": mixed}


def run_stateline(llm: LLM, requests: list[Request]) -> None:
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in requests]
    results = llm.generate(prompts, params, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [n for _, n in requests]


def run_transformers(
    model: transformers.PreTrainedModel, requests: list[Request], batch_size: int
) -> None:
    ordered = sorted(requests, key=lambda request: len(request.prompt) + request.output_length)
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        prompts = [torch.tensor(prompt) for prompt, _ in batch]
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        token_ids, mask = pad(prompts), pad([torch.ones_like(prompt) for prompt in prompts])
        steps = max(n for _, n in batch)
        output = model.generate(
            token_ids, attention_mask=mask, do_sample=False, max_new_tokens=steps, pad_token_id=0
        )
        assert output.shape[1] == token_ids.shape[1] + steps


def median_seconds(runs: list[Callable[[], None]], repeats: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats):
        for run, seconds in zip(runs, samples, strict=True):
            started = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - started)
    return [statistics.median(seconds) for seconds in samples]


def compare(source: str, options: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """Return each workload's output tokens a second: Stateline's, then transformers'."""
    llm = LLM(source, dtype=options.dtype, device="cpu", skip_tokenizer_init=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=options.dtype)
    model.generation_config.eos_token_id = None
    warm_up = [Request([1] * 16, 4)] * 2
    run_stateline(llm, warm_up)
    run_transformers(model, warm_up, 2)

    rates = {}
    workloads = make_workloads(llm.facts.vocab_size, options.batch, options.length)
    for name, requests in workloads.items():
        sizes = {len(requests), max(1, len(requests) // 4)}
        runs = [partial(run_transformers, model, requests, size) for size in sizes]
        ours, *theirs = median_seconds(
            [partial(run_stateline, llm, requests), *runs], options.repeats
        )
        tokens = sum(n for _, n in requests)
        rates[name] = tokens / ours, tokens / min(theirs)
    return rates


def write_random_mamba2(folder: str) -> str:
    torch.manual_seed(0)
    transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**MAMBA2_130M)).save_pretrained(folder)
    return folder


def main() -> None:
    models = ["smollm2", "mamba2"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16, help="requests in the mixed batch")
    parser.add_argument(
        "--length",
        type=int,
        default=64,
        help="the single request's prompt and output lengths; the batch's scale with it",
    )
    options = parser.parse_args()

    table = Table("model", "workload", "Stateline", "transformers", "ratio")
    table.title = f"Output tokens/s in {options.dtype}, on {torch.get_num_threads()} threads"
    table.caption = f"torch {torch.__version__}, transformers {transformers.__version__}"
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            rates = compare(SMOLLM2 if name == "smollm2" else write_random_mamba2(folder), options)
        for workload, (ours, theirs) in rates.items():
            table.add_row(name, workload, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
