"""A model's last attention keeps every token's KV, but attends only for those that are read."""

from functools import partial
from unittest import mock

import pytest
import torch

from stateline.layers import optimizations
from stateline.worker.startup.sizing import Limits
from stateline.worker.startup.warm_up import warm_up
from tests.checkpoints import random_prompts
from tests.engine.parity import (
    CPP,
    FAST_PATHS,
    TORCH,
    TRITON,
    assert_matches,
    assert_matches_oracle,
    make_llm,
    scored,
)
from tests.internals import worker_of
from tests.qwen_images import image_oracle, image_prompts, write_seeing_qwen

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


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It ends as the published ones do, in gated attention with QK norms and M-RoPE."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return write_seeing_qwen("qwen3_5_moe", tmp_path_factory.mktemp("qwen"), **layers)


@pytest.mark.slow
@pytest.mark.parametrize("path", [CPP, TRITON | {"enforce_eager": True}], ids=["cpp", "triton"])
class TestAQwenWithImages:
    @pytest.fixture(autouse=True)
    def prune_short_prompts(self, monkeypatch):
        monkeypatch.setattr(optimizations, "FEWEST_TOKENS_TO_PRUNE", 1)

    def test_it_matches_the_oracle(self, qwen, path):
        prompts = image_prompts(1, 20, 9)
        results, attended = generate(make_llm(qwen, path), prompts)
        assert attended[0] == len(prompts)
        for prompt, result in zip(prompts, results, strict=True):
            assert_matches(partial(image_oracle, qwen, prompt), result)

    @pytest.mark.usefixtures("dots_in_order")
    def test_pruning_changes_no_invariant_bit(self, qwen, path):
        options = {"batch_invariant": True, "kv_cache_dtype": "fp8", "enable_prefix_caching": False}
        llm, prompts = make_llm(qwen, path, **options), image_prompts(20)
        ((pruned,), few), ((whole,), every) = (
            generate(llm, prompts, params) for params in (UNSCORED, scored(3))
        )
        assert (few[0], every[0]) == (1, 20)
        assert pruned.outputs[0].logprobs == whole.outputs[0].logprobs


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
