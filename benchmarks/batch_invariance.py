"""What `batch_invariant` gives, and what it costs. Each figure is taken with it and without.

    python benchmarks/batch_invariance.py completions FOLDER [--sends 1000] [--tokens 500]
    python benchmarks/batch_invariance.py speed FOLDER [--workloads decode1,decode64,prefill,mixed]

`completions` sends one greedy prompt many times amid random traffic, and counts its different
completions. `speed` runs the workloads of `stateline bench`. FOLDER needs only a config.json.
"""

import argparse
import gc
import json
import random

import torch

from stateline import LLM, SamplingParams
from stateline.tools.bench.routing import spread_over_experts
from stateline.tools.bench.workloads import Stopwatch, find_workload

MODES = {"default": False, "invariant": True}


def count_completions(llm: LLM, options: argparse.Namespace) -> dict[str, float]:
    """Calls have random sizes. Half of the sends have a salt of their own, and so start cold."""
    rng, vocabulary = random.Random(0), range(llm.facts.vocab_size)
    prompt = rng.choices(vocabulary, k=options.tokens // 2)
    watched = SamplingParams(temperature=0, max_tokens=options.tokens, ignore_eos=True)
    completions: list[tuple[int, ...]] = []
    while (left := options.sends - len(completions)) > 0:
        requests = []
        for _ in range(min(rng.choice([1, 20, 150, 300]), left)):
            salt = {"cache_salt": str(rng.random())} if rng.random() < 0.5 else {}
            requests.append(({"prompt_token_ids": prompt, **salt}, watched))
        for _ in range(rng.randint(0, len(requests))):
            other = rng.choices(vocabulary, k=rng.randint(1, 2 * options.tokens))
            params = SamplingParams(max_tokens=rng.randint(1, options.tokens), ignore_eos=True)
            requests.append(({"prompt_token_ids": other}, params))
        rng.shuffle(requests)
        prompts, params_of_each = map(list, zip(*requests, strict=True))
        results = llm.generate(prompts, params_of_each, use_tqdm=False)
        completions += [
            tuple(result.outputs[0].token_ids)
            for result, own in zip(results, params_of_each, strict=True)
            if own is watched
        ]
    return {
        "sends": len(completions),
        "completions": len(set(completions)),
        "distinct_tokens": len(set(completions[0])),  # a completion that loops would show little
    }


def measure_speed(llm: LLM, options: argparse.Namespace) -> dict[str, float]:
    stopwatch, workloads = Stopwatch(llm), map(find_workload, options.workloads.split(","))
    return {it.name: stopwatch.measure(it, options.repeats)[it.figure] for it in workloads}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["completions", "speed"])
    parser.add_argument("folder")
    parser.add_argument("--sends", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=500)
    parser.add_argument("--workloads", default="decode1,decode64,prefill,mixed")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--modes", default=",".join(MODES))
    parser.add_argument("--engine", type=json.loads, default={}, help="LLM's arguments, as JSON")
    options = parser.parse_args()
    arguments = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
    arguments |= {"max_model_len": 4096, "max_num_seqs": 384} | options.engine

    figures = {}
    for mode in options.modes.split(","):
        llm = LLM(options.folder, batch_invariant=MODES[mode], **arguments)
        if arguments["load_format"] == "dummy":
            llm.collective_rpc(spread_over_experts)
        take = measure_speed if options.figure == "speed" else count_completions
        figures[mode] = take(llm, options)
        print(json.dumps({mode: figures[mode]}), flush=True)
        del llm
        gc.collect()
        torch.cuda.empty_cache()
    if options.figure == "speed" and len(figures) == len(MODES):
        for name, default in figures["default"].items():
            ratio = figures["invariant"][name] / default
            is_time = find_workload(name).figure == "ms_per_step"
            print(f"{name}: {1 / ratio if is_time else ratio:.0%} of the default's speed")


if __name__ == "__main__":
    main()
