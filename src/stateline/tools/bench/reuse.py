"""The workloads whose prompts share something. Each is timed cold, and then with the sharing."""

import random
import statistics
import time
from typing import TYPE_CHECKING, Any

from stateline.sampling_params import SamplingParams
from stateline.tools.bench.workloads import Workload

if TYPE_CHECKING:
    from stateline import LLM

_FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
_ANSWER_TOKENS = 32  # that end a chat's history


class ReuseStopwatch:
    def __init__(self, llm: "LLM") -> None:
        self._llm = llm
        self._random = random.Random(1)
        vocab_size = llm.facts.vocab_size
        self._vocabulary = range(min(vocab_size, llm.image_token_id or vocab_size))

    def measure(self, workload: Workload, repeats: int) -> dict[str, Any]:
        cold, warm, cached = zip(
            *[self._pair(workload) for _ in range(repeats + 1)][1:], strict=True
        )
        return {
            "figure": workload.figure,
            workload.figure: statistics.median(cold) / statistics.median(warm),
            "cold_seconds": cold,
            "seconds": warm,
            "cached_tokens": cached,
        }

    def _pair(self, workload: Workload) -> tuple[float, float, int]:
        """The seconds of prompts that share nothing, those of the workload's, and its hits."""
        lengths = [length for length, _ in workload.requests]
        cold, _ = self._time([self._tokens(length) for length in lengths])
        if len(lengths) == 1:
            shared = self._history(workload.shared)
        else:
            shared = self._tokens(workload.shared)
        return cold, *self._time([shared + self._tokens(it - len(shared)) for it in lengths])

    def _history(self, length: int) -> list[int]:
        prompt = self._tokens(length - _ANSWER_TOKENS)
        params = SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True, detokenize=False)
        (result,) = self._llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        return prompt + result.outputs[0].token_ids

    def _time(self, token_ids: list[list[int]]) -> tuple[float, int]:
        prompts = [{"prompt_token_ids": each} for each in token_ids]
        started = time.perf_counter()
        results = self._llm.generate(prompts, _FIRST_TOKEN, use_tqdm=False)
        return time.perf_counter() - started, sum(result.num_cached_tokens for result in results)

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=count)
