"""What FP8 KV or an int8 state gains in room and speed over the default dtypes, as JSON.

    python benchmarks/narrow_memory.py FOLDER WORKLOAD

FOLDER holds a config.json, and the weights are random. `mixed` and `prefill32k` try FP8 KV, and
`decode256` an int8 state.
"""

import gc
import json
from typing import Annotated, Any

import typer

from stateline import LLM
from stateline.tools.bench.routing import spread_over_experts
from stateline.tools.bench.workloads import Lengths, Stopwatch, Workload, find_workload

ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
FP8, INT8 = {"kv_cache_dtype": "fp8"}, {"mamba_ssm_cache_dtype": "int8"}
EIGHT_BITS = {"mixed": FP8, "prefill32k": FP8, "decode256": INT8}
LENGTH, LONG_PROMPT = 2048, 32000


def start(folder: str, workload: str, eight_bits: bool, **arguments: Any) -> LLM:
    """Room is compared only if each engine takes all of the card, as it does by default."""
    limits = {"max_model_len": LENGTH}
    if workload == "prefill32k":
        limits = {"max_model_len": LONG_PROMPT + 1, "max_num_seqs": 1}
    dtypes = EIGHT_BITS[workload] if eight_bits else {}
    llm = LLM(folder, **ENGINE | limits | dtypes | arguments)
    llm.collective_rpc(spread_over_experts)
    return llm


def measure(llm: LLM, workload: str, repeats: int = 2, shrink: int = 1) -> dict[str, float]:
    """Higher is better in every figure."""
    stopwatch = Stopwatch(llm)
    if workload == "prefill32k":
        prompt = Workload(workload, [Lengths(LONG_PROMPT // shrink, 1)], "input_tok_s")
        return {"input_tok_s": stopwatch.measure(prompt, repeats)["input_tok_s"]}
    whole = find_workload(workload)
    timed = stopwatch.measure(whole._replace(requests=whole.requests[::shrink]), repeats)
    worker = llm._engine.client.core.executor.worker
    sequences = worker.pages // worker.layout.sequence_pages(LENGTH)
    if workload == "mixed":
        return {"tokens_that_fit": sequences * LENGTH, "output_tok_s": timed["output_tok_s"]}
    return {"sequences_that_fit": sequences, "steps_per_s": 1e3 / timed["ms_per_step"]}


def main(
    folder: str,
    workload: Annotated[str, typer.Argument(help=", ".join(EIGHT_BITS))],
    repeats: int = 2,
    shrink: Annotated[int, typer.Option(help="Divides the workload, for a trial.")] = 1,
) -> None:
    if workload not in EIGHT_BITS:
        raise typer.BadParameter(f"The workload must be one of {', '.join(EIGHT_BITS)}.")
    default = measure(start(folder, workload, False), workload, repeats, shrink)
    gc.collect()  # that engine must have given its memory back
    narrow = measure(start(folder, workload, True), workload, repeats, shrink)
    ratio = {name: narrow[name] / default[name] for name in default}
    print(json.dumps({"workload": workload, "default": default, "8 bits": narrow, "ratio": ratio}))


if __name__ == "__main__":
    typer.run(main)
