"""A model's last attention keeps every token's KV, but attends only for those that are read."""

from unittest import mock

import pytest
import torch

from stateline.layers import optimizations
from stateline.worker.startup.sizing import Limits
from stateline.worker.startup.warm_up import warm_up
from tests.checkpoints import random_prompts
from tests.engine.parity import FAST_PATHS, TORCH, assert_matches_oracle, make_llm, scored
from tests.internals import worker_of

ROOMY = {"max_num_batched_tokens": 1100, "enable_prefix_caching": False}
UNSCORED = scored(3, prompt_logprobs=None)


def last_attention(llm):
    return worker_of(llm).model.decoder.blocks[-2].layer


def spy_on(llm):
    """A hook would switch the pruning off."""
    attention = last_attention(llm)
    return mock.patch.object(attention, "before_projection", wraps=attention.before_projection)


def generate(llm, prompts, params=UNSCORED):
    """Return the results, and how many tokens attended in each step."""
    with spy_on(llm) as spy:
        results = llm.generate(prompts, params, use_tqdm=False)
    return results, [len(call.args[0]) for call in spy.call_args_list]


@pytest.fixture(scope="module")
def llama(checkpoint):
    return make_llm(checkpoint("llama"), **ROOMY)


@pytest.mark.parametrize("path", [pytest.param(TORCH, id="torch"), *FAST_PATHS[::2]])
def test_only_last_tokens_attend(checkpoint, path):
    """The second step has decoding rows, the rest of a prompt, and a chunk that samples nothing."""
    llm = make_llm(checkpoint("llama"), path, **ROOMY)
    results, attended = generate(llm, random_prompts(1, 500, 900, 1000))
    assert max(attended[:2]) <= 4
    assert_matches_oracle(checkpoint("llama"), results)


def test_sixteen_bits_skip_the_other_tokens_queries(checkpoint):
    llm = make_llm(checkpoint("llama"), dtype="bfloat16", **ROOMY)
    projection = last_attention(llm).qkv.weight
    with mock.patch.object(projection, "linear", wraps=projection.linear) as whole:
        results, _ = generate(llm, random_prompts(1050))
    assert {len(call.args[0]) for call in whole.call_args_list} == {1}
    assert_matches_oracle(checkpoint("llama"), results, torch.bfloat16)


def test_scored_prompt_tokens_attend(checkpoint, llama):
    results, attended = generate(llama, random_prompts(1040, 9), [UNSCORED, scored(1)])
    assert attended[0] == 1049
    assert_matches_oracle(checkpoint("llama"), results)


@pytest.mark.parametrize("place", ["", "qkv", "attend", "out"])
def test_a_hook_sees_every_token(llama, place):
    seen, changed = [], last_attention(llama).get_submodule(place)
    with changed.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]))):
        generate(llama, random_prompts(1040))
    assert seen[0] == 1040


def test_a_short_step_and_the_switch_leave_it_whole(llama, monkeypatch):
    assert generate(llama, random_prompts(1000))[1][0] == 1000
    monkeypatch.setenv(optimizations.SWITCH, "pruning")
    assert generate(llama, random_prompts(1040))[1][0] == 1040


def test_the_warm_up_has_a_pruned_step(checkpoint):
    llm = make_llm(checkpoint("llama"), **ROOMY)
    limits = Limits(
        max_num_seqs=2, max_num_batched_tokens=1100, max_model_len=2048, max_encoder_inputs=0
    )
    with torch.inference_mode(), spy_on(llm) as spy:
        warm_up(worker_of(llm).runner, limits)
    assert len(spy.call_args_list[0].args[0]) == 1100
    assert len(spy.call_args.args[0]) == 1 and spy.call_args.args[1].reads_only_last_tokens
