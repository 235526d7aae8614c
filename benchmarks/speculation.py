"""What n-gram speculation gains on real weights, and what its steps cost on random ones."""

import json
import random
import statistics
import time
from itertools import pairwise

import typer

from stateline import LLM, SamplingParams

app = typer.Typer()

DRAFTS = 4
NGRAMS = {
    "method": "ngram",
    "num_speculative_tokens": DRAFTS,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
TEXT = (
    "The harbour master keeps a log of every boat that leaves before dawn. On Monday she noted "
    "three trawlers, a pilot boat and a small ferry. The ferry came back at noon with a broken "
    "mast, and its crew spent the afternoon looking for a carpenter. By evening the wind had "
    "dropped, the trawlers were home, and the harbour master closed her log for the day."
)
EDITS = ["replace Monday with Friday", "replace ferry with yacht", "correct any spelling"]


@app.command()
def gain(model: str, dtype: str = "auto", repeats: int = 3) -> None:
    """One request at a time, greedy, prefill included. The two engines alternate."""
    sizes = {"max_num_seqs": 1, "max_model_len": 1024, "gpu_memory_utilization": 0.4}
    engines = {
        name: LLM(model, dtype=dtype, speculative_config=config, **sizes)
        for name, config in (("plain", None), ("ngram", NGRAMS))
    }
    chats = [[{"role": "user", "content": f"Copy this text, but {it}:\n\n{TEXT}"}] for it in EDITS]
    params = SamplingParams(temperature=0, max_tokens=96)
    rates, answers = {name: [] for name in engines}, {}
    for _ in range(repeats):
        for name, llm in engines.items():
            llm.reset_prefix_cache()
            started = time.perf_counter()
            answers[name] = [it.outputs[0].token_ids for it in llm.chat(chats, params, False)]
            rates[name].append(sum(map(len, answers[name])) / (time.perf_counter() - started))
    counts = {metric.name: metric.value for metric in engines["ngram"].get_metrics()}
    report = {f"{name}_tok_s": statistics.median(rates[name]) for name in engines}
    report["acceptance"] = (
        counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]
    )
    print(json.dumps(report | {"same_tokens": answers["plain"] == answers["ngram"]}, indent=1))


@app.command()
def cost(folder: str, dtype: str = "bfloat16", max_model_len: int = 4096) -> None:
    """Milliseconds a step, with drafts always on and without, and the sequences that fit."""
    report = {}
    always = NGRAMS | {"prompt_lookup_min": 1, "adaptive": False}
    for name, config in (("plain", None), ("ngram", always)):
        llm = LLM(
            folder,
            dtype=dtype,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=max_model_len,
            speculative_config=config,
        )
        core = llm._engine.client.core  # steps and pages have no public name
        report[name] = {f"batch{size}_ms": step_ms(llm, core, size) for size in (1, 32)}
        for length in (1, max_model_len):
            fitting = core.executor.pages // core.executor.layout.sequence_pages(length)
            report[name][f"sequences_of_{length}"] = fitting
        del llm, core
    report["ratio"] = {key: value / report["plain"][key] for key, value in report["ngram"].items()}
    print(json.dumps(report, indent=1))


def step_ms(llm: LLM, core, batch: int) -> float:
    """The median time between steps in which the whole batch decodes."""
    ends, update = [], core.scheduler.update_from_output

    def timed(result):
        if len(result.token_ids) == batch:
            ends.append(time.perf_counter())
        return update(result)

    # With two tokens to choose from, an n-gram always matches, and so every draft is real.
    prompts = [{"prompt_token_ids": random.choices([5, 6], k=128)} for _ in range(batch)]
    core.scheduler.update_from_output = timed
    params = SamplingParams(max_tokens=256, ignore_eos=True, logit_bias={5: 100, 6: 100})
    llm.generate(prompts, params, use_tqdm=False)
    del core.scheduler.update_from_output
    return 1e3 * statistics.median(later - earlier for earlier, later in pairwise(ends))


if __name__ == "__main__":
    app()
