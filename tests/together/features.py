"""The features that a scenario may combine. A new one joins with an entry in FEATURES."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import NamedTuple

import torch

from stateline.layers.matrix import matrices_of
from tests.draft_heads import KINDS_WITH_A_HEAD
from tests.internals import workers_of
from tests.together import on_engine, on_request
from tests.together.scenario import (
    Outcome,
    Request,
    Scenario,
)


class Feature(NamedTuple):
    happened: Callable[[Outcome], object]  # turns go on until this is true
    engine: Callable[[Scenario, Random], None] | None = None  # these run in the table's order
    request: Callable[[Request, Random], None] | None = None  # for some of the requests
    # Features of one group exclude each other: in an engine, or else in a request.
    group: str | None = None
    possible: Callable[[str, bool], bool] = lambda kind, on_gpu: True
    rare: bool = False  # few architectures have it, so it goes before the rest of its group


# How to tell that they happened


def counted(name):
    return lambda outcome: outcome.counters[name]


def some_choice(feature, condition):
    return lambda outcome: any(map(condition, outcome.choices(feature)))


def choices_differed(outcome):
    return any(len({str(it.token_ids) for it in each.outputs}) > 1 for _, each in outcome.answers)


def both_adapters_answered(outcome):
    return {0, 1} <= {it.adapter for it, result in outcome.answers if result.outputs[0].token_ids}


def a_prompt_was_chunked(outcome):
    budget = outcome.llm.facts.max_num_batched_tokens
    return any(
        len(it.prompt_token_ids) - it.num_cached_tokens > budget for _, it in outcome.answers
    )


def an_image_was_repeated(outcome):
    media = (it.prompt.get("multi_modal_data", {}) for it, _ in outcome.answers)
    return sum(each.get("image") == [on_request.SAME_IMAGE] for each in media) > 1


def ran_on_several_ranks(outcome):
    return len(workers_of(outcome.llm)) > 1


def holds_packed_weights(outcome):
    decoder = workers_of(outcome.llm)[0].model.decoder
    return any(matrix.data.dtype == torch.uint8 for matrix in matrices_of(decoder))


def on_the_cpu(kind, on_gpu):
    return not on_gpu


def with_llguidance(kind, on_gpu):
    return not on_gpu or bool(find_spec("llguidance"))


def with_peft(kind, on_gpu):
    return not on_gpu or bool(find_spec("peft"))


# No KV grows in the first four once they have a prompt, and the arena of the others always has room
# for a whole input.
NEVER_FULL = {"mamba", "falcon_mamba", "mamba2", "mistral", "mllama", "bart"}
accepted = counted("spec_decode_num_accepted_tokens")

FEATURES = {
    "bfloat16": Feature(
        lambda it: it.llm.facts.dtype == "bfloat16", on_engine.bfloat16, group="precision"
    ),
    # Only FP8 weights match this oracle. A GPU would also round the inputs of their GEMMs.
    "fp8": Feature(lambda it: it.answers, on_engine.fp8, group="precision", possible=on_the_cpu),
    "packed weights": Feature(holds_packed_weights, on_engine.packed_weights, group="precision"),
    "8-bit memory": Feature(
        lambda it: it.llm.facts.kv_cache_dtype == "fp8",
        on_engine.narrow_the_memory,
        group="precision",
    ),
    "adapters": Feature(
        both_adapters_answered,
        on_engine.tune_adapters,
        on_request.use_an_adapter,
        possible=with_peft,
    ),
    "same bits": Feature(
        lambda it: workers_of(it.llm)[0].runner.kernels.batch_invariant,
        on_engine.arguments(batch_invariant=[True]),
    ),
    "reuse": Feature(counted("prefix_cache_hits"), on_engine.reuse_prefixes, group="reuse"),
    "host tier": Feature(
        counted("external_prefix_cache_hits"), on_engine.keep_on_the_host, group="reuse"
    ),
    "ngrams": Feature(
        accepted, partial(on_engine.speculate_with_ngrams, adaptive=False), group="drafts"
    ),
    "adaptive ngrams": Feature(
        accepted, partial(on_engine.speculate_with_ngrams, adaptive=None), group="drafts"
    ),
    "draft model": Feature(
        accepted, partial(on_engine.speculate_with_a_model, adaptive=False), group="drafts"
    ),
    "adaptive draft model": Feature(
        accepted, partial(on_engine.speculate_with_a_model, adaptive=None), group="drafts"
    ),
    "draft head": Feature(
        accepted,
        on_engine.speculate_with_a_head,
        group="drafts",
        possible=lambda kind, on_gpu: kind in KINDS_WITH_A_HEAD,
        rare=True,
    ),
    "token budget": Feature(
        a_prompt_was_chunked, on_engine.arguments(max_num_batched_tokens=[13, 23, 40])
    ),
    # These ranks are threads, which can't capture graphs side by side.
    "tensor parallel": Feature(
        ran_on_several_ranks,
        on_engine.arguments(tensor_parallel_size=[2], enable_expert_parallel=[True, False]),
        group="ranks",
        possible=on_the_cpu,
    ),
    "pipeline parallel": Feature(
        ran_on_several_ranks,
        on_engine.arguments(pipeline_parallel_size=[2]),
        None,
        "ranks",
        on_the_cpu,
    ),
    "nan": Feature(
        some_choice("nan", lambda it: it.finish_reason == "error"),
        on_engine.poison_an_embedding,
        on_request.meet_a_nan,
        group="ending",
        possible=lambda kind, on_gpu: kind != "bart",  # whose head is always its embedding
    ),
    "small arena": Feature(
        counted("num_preemptions"),
        on_engine.shrink_the_arena,
        group="preemption",
        possible=lambda kind, on_gpu: kind not in NEVER_FULL,
    ),
    "forced preemption": Feature(
        counted("num_preemptions"),
        on_engine.preempt_by_hand,
        group="preemption",
        possible=lambda kind, on_gpu: kind in NEVER_FULL,
    ),
    "rollouts": Feature(
        lambda it: workers_of(it.llm)[0].status().weights_epoch, on_engine.train_in_the_loop
    ),
    "sampling": Feature(
        some_choice("sampling", lambda it: it.token_ids), request=on_request.sample
    ),
    "n": Feature(choices_differed, request=on_request.several_choices),
    "penalties": Feature(
        some_choice("penalties", lambda it: len(it.token_ids) > 1),
        request=on_request.options(presence_penalty=[0, 1.0], frequency_penalty=[0.3, -0.2]),
    ),
    "prompt logprobs": Feature(
        lambda it: any(result.finished and result.prompt_logprobs for _, result in it.answers),
        request=on_request.options(prompt_logprobs=[1, 2]),
    ),
    "stop strings": Feature(
        some_choice("stop strings", lambda it: it.stop_reason),
        request=on_request.stop_at_a_string,
        group="ending",
    ),
    "stop tokens": Feature(
        some_choice("stop tokens", lambda it: it.stop_reason),
        request=on_request.stop_at_a_token,
        group="ending",
    ),
    "grammar": Feature(
        some_choice("grammar", lambda it: it.finish_reason == "stop"),
        request=on_request.follow_a_grammar,
        group="ending",
        possible=with_llguidance,
    ),
    "thinking budget": Feature(
        some_choice("thinking budget", lambda it: "</think>" in it.text),
        request=on_request.think_within_a_budget,
        group="ending",
        # A plain prompt goes to BART's encoder, so it opens no think block.
        possible=lambda kind, on_gpu: kind != "bart" and with_llguidance(kind, on_gpu),
    ),
    "bad words": Feature(
        some_choice("bad words", lambda it: len(it.token_ids) > 4),
        request=on_request.ban_words,
        group="ending",
    ),
    "allowed tokens": Feature(
        some_choice("allowed tokens", lambda it: it.token_ids),
        request=on_request.allow_a_few_tokens,
        group="ending",
    ),
    "priorities": Feature(
        some_choice("priorities", lambda it: it.token_ids), request=on_request.prioritise
    ),
    "repeated image": Feature(
        an_image_was_repeated,
        request=on_request.show_the_same_image,
        possible=lambda kind, on_gpu: kind == "mllama" or kind.endswith("_images"),
    ),
    "aborts": Feature(
        some_choice("aborts", lambda it: not it.finished()), request=on_request.abort
    ),
}
