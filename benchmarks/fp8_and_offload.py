"""Measure FP8, offload and `stateline plan`, and print the figures as JSON.

    python benchmarks/fp8_and_offload.py speed FOLDER [--offload-gib 4]
    python benchmarks/fp8_and_offload.py perplexity TEXT [--model NAME] [--tokens 16384]

`speed` needs a GPU, and a FOLDER with a config.json. It starts three engines in turn, on the same
random weights: in bfloat16, in FP8, and with offload. `perplexity` runs anywhere. TEXT is plain
text, or JSON lines, whose strings are joined.
"""

import argparse
import gc
import json
import math
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

from stateline import LLM, SamplingParams
from stateline.config.arguments import check_arguments
from stateline.kernels.torch import fp8
from stateline.kernels.torch.fp8 import linear as fp8_linear
from stateline.tools.bench.workloads import Lengths, Stopwatch, find_workload
from stateline.tools.capacity.plan_report import make_plan

PASSAGE_TOKENS = 512
OFFLOAD_STEPS = 24


def speed(folder: str, offload_gib: float) -> dict:
    plain = run_engine(folder)
    quantized = run_engine(folder, quantization="fp8")
    offloaded = run_engine(folder, cpu_offload_gb=offload_gib)
    tokens = [run.pop("token_ids") for run in (plain, quantized, offloaded)]
    fetched = offloaded["offloaded_gib"] * 2**30 / (offloaded["decode1_ms"] / 1e3)
    link = host_to_card_bytes_per_s()
    return {
        "bfloat16": plain,
        "fp8": quantized,
        "offload": offloaded,
        "fp8_decode1_speedup": plain["decode1_ms"] / quantized["decode1_ms"],
        "fp8_prefill_speedup": quantized["prefill_tok_s"] / plain["prefill_tok_s"],
        "offload_same_tokens": tokens[0] == tokens[2],
        "host_to_card_gb_s": link / 1e9,
        "offload_share_of_bandwidth": fetched / link,
    }


def run_engine(folder: str, **arguments: object) -> dict:
    gc.collect()  # the engine before must have given its memory back
    arguments |= {"load_format": "dummy", "dtype": "bfloat16", "max_model_len": 4096}
    plan = make_plan(check_arguments(folder, arguments).engine, None)
    llm = LLM(folder, skip_tokenizer_init=True, **arguments)
    worker, stopwatch = llm._engine.client.core.executor.worker, Stopwatch(llm)

    decode = find_workload("decode1")
    if "cpu_offload_gb" in arguments:  # its steps are slow
        decode = decode._replace(requests=[Lengths(128, OFFLOAD_STEPS)])
    prompts = [{"prompt_token_ids": list(range(n, 3 * n))} for n in (5, 60, 200)]
    greedy = SamplingParams(temperature=0, max_tokens=OFFLOAD_STEPS, ignore_eos=True)
    results = llm.generate(prompts, greedy, use_tqdm=False)
    return {
        "decode1_ms": stopwatch.measure(decode, 1)["ms_per_step"],
        "prefill_tok_s": stopwatch.measure(find_workload("prefill"), 2)["input_tok_s"],
        "offloaded_gib": plan["offloaded_gib_per_gpu"],
        "sequences_planned": plan["sequences"][-1]["count"],
        "sequences_in_engine": worker.pages // worker.layout.sequence_pages(4096),
        "token_ids": [result.outputs[0].token_ids for result in results],
    }


def host_to_card_bytes_per_s() -> float:
    source = torch.ones(2**30, dtype=torch.uint8, pin_memory=True)
    target, samples = source.cuda(), []
    for _ in range(5):
        torch.cuda.synchronize()
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - started)
    return source.nbytes / min(samples)


def perplexity(text: Path, model: str, tokens: int) -> dict:
    content = text.read_text(encoding="utf-8-sig")
    if text.suffix == ".jsonl":
        records = map(json.loads, filter(str.strip, content.splitlines()))
        content = "\n".join(v for each in records for v in each.values() if isinstance(v, str))
    on_gpu = torch.cuda.is_available()

    def score(round_inputs: bool = False, **arguments: object) -> float:
        llm = LLM(model, dtype="bfloat16" if on_gpu else "float32", max_num_seqs=8, **arguments)
        ids = llm.get_tokenizer().encode(content[: 20 * tokens])[:tokens]
        passages = [ids[at : at + PASSAGE_TOKENS] for at in range(0, len(ids), PASSAGE_TOKENS)]
        as_a_card = patch.object(fp8, "linear", with_rounded_inputs)
        with as_a_card if round_inputs else nullcontext():
            results = llm.generate(
                [{"prompt_token_ids": passage} for passage in passages],
                SamplingParams(max_tokens=1, prompt_logprobs=0),
            )
        logprobs = [
            entries[token].logprob
            for passage, result in zip(passages, results, strict=True)
            for token, entries in zip(passage[1:], result.prompt_logprobs[1:], strict=True)
        ]
        return math.exp(-sum(logprobs) / len(logprobs))

    figures = {"unquantised": score(), "fp8": score(quantization="fp8")}
    if not on_gpu:
        figures["fp8_with_rounded_inputs"] = score(round_inputs=True, quantization="fp8")
    plain = figures["unquantised"]
    return {name: {"perplexity": p, "rise": f"{p / plain - 1:.2%}"} for name, p in figures.items()}


def with_rounded_inputs(x, matrix, bias):
    """What a card with FP8 computes, except that it also adds up in fewer bits."""
    values, scales = fp8.quantize(x)
    return fp8_linear(values.to(x.dtype) * scales, matrix, bias)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("speed")
    command.add_argument("folder")
    command.add_argument("--offload-gib", type=float, default=4)
    command.set_defaults(run=speed)
    command = commands.add_parser("perplexity")
    command.add_argument("text", type=Path)
    command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.add_argument("--tokens", type=int, default=16384)
    command.set_defaults(run=perplexity)
    options = vars(parser.parse_args())
    if options["run"] is speed and not torch.cuda.is_available():
        parser.error("speed needs a CUDA GPU")
    print(json.dumps(options.pop("run")(**options), indent=1))


if __name__ == "__main__":
    main()
