"""An engine that decodes greedily, and returns traces."""

import gc
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from stateline.config.hf_config import Config
from stateline.console import logger
from stateline.entrypoints.llm_engine import LLMEngine
from stateline.executor.uniproc import UniProcExecutor
from stateline.frontend.prompts import Prompt
from stateline.frontend.request_state import RequestState
from stateline.layers.decoder import Decoder
from stateline.outputs import Logprob, RequestOutput
from stateline.quantization.quant_config import format_named, read_quant_config
from stateline.sampling_params import SamplingParams
from stateline.tools.verify.rounding import coarsest
from stateline.tools.verify.taps import Taps
from stateline.tools.verify.trace import TOP, Top, Trace


class Case(NamedTuple):
    """A prompt to compare, and how many tokens to generate for it."""

    prompt: Prompt  # preprocessed, but with its images as they were given
    length: int  # of the output


class Probe(LLMEngine):
    """An engine that records traces. Use it in a `with`, which frees the model's memory."""

    def __init__(self, config: EngineConfig) -> None:
        level = logger.level  # a start-up report for each of several engines would drown the rest
        logger.setLevel(max(level, logging.WARNING))
        try:
            super().__init__(Settings(config, skip_tokenizer_init=True))
        finally:
            logger.setLevel(level)
        self.config = config

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        del self.client

    @property
    def decoder(self) -> Decoder | None:
        """The model's decoder, or None if it is in other processes."""
        executor = self.client.core.executor
        return executor.worker.model.decoder if isinstance(executor, UniProcExecutor) else None

    @property
    def precision(self) -> str:
        """The precision of the model's quantized format if it has one, or else of its dtypes."""
        facts, name = self.facts, self.config.quantization
        stored = read_quant_config(Config(self.files.config, self.config.hf_overrides))
        quant_format = stored or (format_named(name) if name else None)
        if quant_format and quant_format.precision:
            return quant_format.precision
        state = facts.state_dtype if facts.state_bytes else facts.dtype
        has_kv = facts.kv_bytes_per_token or facts.sliding_window or facts.max_encoder_inputs
        if state == "int8" or (has_kv and facts.kv_cache_dtype == "fp8"):
            return "fp8"  # transformers can't round its memory, so this noise stands in
        return coarsest(facts.dtype, state)

    def holds(self, case: Case) -> bool:
        """Whether a case that was made for another engine is within this one's limits."""
        limit, (prompt, length) = self.facts.max_model_len, case
        fits = limit is None or len(prompt.token_ids) + length <= limit
        return fits and len(prompt.encoder_inputs) <= self.facts.max_encoder_inputs

    def count(self, metric: str) -> int:
        return int(sum(each.value for each in self.metrics() if each.name == f"vllm:{metric}"))

    def together(self, cases: Sequence[Case], *, score_prompts: bool = True) -> list[Trace]:
        """Run the cases as one batch."""
        top = min(TOP, self.facts.vocab_size)
        requests: list[RequestState] = []
        for prompt, length in cases:
            params = SamplingParams(
                temperature=0,
                max_tokens=length,
                ignore_eos=True,
                logprobs=top,
                prompt_logprobs=top if score_prompts else None,
            )
            requests.append(RequestState(str(len(requests)), prompt, params, None))
        self.run(requests)
        return [_trace(request.output, top) for request in requests]

    def alone(self, cases: Sequence[Case]) -> list[Trace]:
        """Run the cases one at a time."""
        return [trace for case in cases for trace in self.together([case])]

    def tapped(self, case: Case, forced: Sequence[Tensor] = ()) -> Trace:
        """Run one case, and record each layer's input if the layers are in this process."""
        if self.decoder is None:
            return self.together([case])[0]
        taps = Taps(self.decoder)
        with taps.attached(forced):
            (trace,) = self.together([case])
        tokens = len(case.prompt.token_ids) + len(trace.chosen) - 1  # a failure is seen a step late
        trace.streams = [stream[:tokens] for stream in taps.streams()]
        trace.encoded = taps.encoded()
        return trace


def release_memory() -> None:
    """Give the memory of dropped models back to the GPU, which counts it as used until then."""
    gc.collect()
    torch.cuda.empty_cache()


def _trace(output: RequestOutput, count: int) -> Trace:
    (completion,) = output.outputs
    positions = [*(output.prompt_logprobs or ()), *(completion.logprobs or ())]
    rows = [_likeliest(entries, count) for entries in positions if entries is not None]
    chosen = completion.token_ids
    if completion.finish_reason == "error":  # it ends with NaN, so that its layers are judged
        chosen = [*chosen, 0]
        scored = 0 if output.prompt_logprobs is None else len(output.prompt_token_ids) - 1
        rows += [(list(range(count)), [math.nan] * count)] * (scored + len(chosen) - len(rows))
    token_ids, logprobs = zip(*rows, strict=True)
    return Trace(chosen, Top(torch.tensor(token_ids), torch.tensor(logprobs)))


def _likeliest(entries: dict[int, Logprob], count: int) -> tuple[list[int], list[float]]:
    token_ids = sorted(entries, key=lambda token_id: -entries[token_id].logprob)[:count]
    return token_ids, [entries[token_id].logprob for token_id in token_ids]
