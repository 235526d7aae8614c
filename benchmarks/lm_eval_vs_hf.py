"""Run lm-eval through Stateline and through its own `hf` backend, and compare answers and time.

    STATELINE_SHARED=... python benchmarks/lm_eval_vs_hf.py [--tasks arc gsm8k] [--limit 100]

Both sides run in float32 in this process, with the same threads. Loading the model isn't timed;
building the requests, tokenising and scoring are. No generated code is executed.
"""

import argparse
import json
import time
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import lm_eval
import torch
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from rich.console import Console
from rich.table import Table

TASK_FOLDER = Path(__file__).parents[1] / "tests" / "accuracy" / "tasks"
TASKS = {  # lm-eval's name, and how many problems
    "arc": ("arc_challenge_local", None),
    "winogrande": ("winogrande_local", None),
    "gsm8k": ("gsm8k_local", 100),
    "humaneval": ("humaneval_text_local", 40),
}
Run = dict[str, Any]


@cache
def load(side: str, model: str, device: str, batch_size: int) -> LM:
    if side == "hf":
        return HFLM(model, dtype="float32", device=device, batch_size=batch_size)
    from stateline.integrations.lm_eval import StatelineLM

    return StatelineLM(model, dtype="float32", device=device)


def evaluate(lm: LM, task: str, limit: int | None) -> Run:
    manager = TaskManager(include_path=str(TASK_FOLDER), include_defaults=False)
    started, cpu_started = time.perf_counter(), time.process_time()
    results = lm_eval.simple_evaluate(
        lm, tasks=[task], limit=limit, task_manager=manager, bootstrap_iters=0
    )
    samples, scores = results["samples"][task], results["results"][task]
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "scores": {
            name.partition(",")[0]: float(score)
            for name, score in scores.items()
            if "," in name and "stderr" not in name
        },
        "prompts": [sample["arguments"][0][0] for sample in samples],
        # For each problem, a text or each choice's log-likelihood.
        "answers": [
            first if isinstance(first := sample["resps"][0][0], str) else likelihoods(sample)
            for sample in samples
        ],
    }


def likelihoods(sample: dict[str, Any]) -> list[float]:
    return [likelihood for ((likelihood, _),) in sample["resps"]]


def run_side(side: str, name: str, options: argparse.Namespace) -> Run:
    task, usual_limit = TASKS[name]
    limit = options.limit or usual_limit
    key = f"{options.model.replace('/', '--')}-{name}-{limit or 'all'}-{options.batch_size}.json"
    kept = options.keep_hf / key if side == "hf" and options.keep_hf else None
    if kept and kept.exists():
        return json.loads(kept.read_text())
    run = evaluate(load(side, options.model, options.device, options.batch_size), task, limit)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(run))
    return run


def compare_choices(ours: Run, theirs: Run) -> tuple[list[float], float]:
    """hf's margin wherever the choice differs, and the largest difference in a log-likelihood."""
    margins, largest = [], 0.0
    for pair in zip(ours["answers"], theirs["answers"], strict=True):
        our, their = torch.tensor(pair, dtype=torch.float64)
        largest = max(largest, (our - their).abs().max().item())
        if our.argmax() != their.argmax():
            margins.append((their.max() - their[our.argmax()]).item())
    return margins, largest


def compare_texts(ours: Run, theirs: Run, options: argparse.Namespace) -> list[float]:
    """hf's margin between its two likeliest tokens, wherever two texts part."""
    margins = []
    for prompt, *texts in zip(ours["prompts"], ours["answers"], theirs["answers"], strict=True):
        if texts[0] != texts[1]:
            hf = load("hf", options.model, options.device, options.batch_size)
            encoded = (hf.tok_encode(text, add_special_tokens=False) for text in texts)
            pairs = zip(*encoded, strict=False)
            shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            token_ids = torch.tensor([hf.tok_encode(prompt) + shared], device=hf.device)
            with torch.no_grad():
                first, second = hf.model(token_ids).logits[0, -1].topk(2).values
            margins.append((first - second).item())
    return margins


def report(name: str, ours: Run, theirs: Run, options: argparse.Namespace) -> Table:
    table = Table(name, "Stateline", "hf", "hf / Stateline")
    for score in ours["scores"]:
        table.add_row(score, *(f"{run['scores'][score]:.4f}" for run in (ours, theirs)))
    for label, key in [("seconds", "seconds"), ("CPU-seconds", "cpu_seconds")]:
        times = (f"{run[key]:.1f}" for run in (ours, theirs))
        table.add_row(label, *times, f"{theirs[key] / ours[key]:.2f}")

    if isinstance(ours["answers"][0], str):
        margins, detail = compare_texts(ours, theirs, options), ""
    else:
        margins, largest = compare_choices(ours, theirs)
        detail = f" Log-likelihoods differ by at most {largest:.1e}."
    if margins:
        detail += f" hf's margins in the others: {', '.join(f'{m:.1e}' for m in margins)}."
    count = len(ours["answers"])
    table.caption = f"{count - len(margins)} of {count} answers are equal.{detail}"
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--limit", type=int, help="problems of each task")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=16, help="hf's")
    parser.add_argument(
        "--keep-hf", type=Path, help="a folder that keeps hf's answers and times for later runs"
    )
    options = parser.parse_args()

    for name in options.tasks:
        theirs, ours = (run_side(side, name, options) for side in ("hf", "stateline"))
        Console().print(report(name, ours, theirs, options))


if __name__ == "__main__":
    main()
