"""What prefix reuse reaches, and what it must never reach. Every hit is held to the oracle."""

import numpy as np
import pytest

from stateline import SamplingParams
from tests.api.text_model import write_text_model
from tests.checkpoints import random_prompts
from tests.draft_heads import mtp, with_draft_head
from tests.engine.parity import (
    FAST_PATHS,
    FEW_TOKENS,
    assert_matches_oracle,
    counters,
    draft_model,
    make_llm,
    ngrams,
    scored,
)
from tests.internals import (
    engine_of,
    preempt_at,
    record_encodings,
    record_steps,
    snapshot_answers,
    submit,
)
from tests.parallel.threads import split_llm

pytestmark = pytest.mark.parametrize("path", FAST_PATHS[:2])

PARAMS = scored(6, prompt_logprobs=None)
REACH = 64  # a hit ends at most this far before the shared part does
DRAFTS = ["ngrams", "model", "head", "head in a pipeline"]
FORGETS_THOUGHTS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>{% endif %}"
)


@pytest.fixture
def folder(checkpoint):
    return checkpoint("bamba")


def with_one_stem(length, count):
    stem, *tails = (each["prompt_token_ids"] for each in random_prompts(length, *[70] * count))
    return [{"prompt_token_ids": stem + tail} for tail in tails]


def checked(folder, results):
    """Each result's cached tokens."""
    assert_matches_oracle(folder, results)
    return [result.num_cached_tokens for result in results]


def run(llm, folder, prompts, params=PARAMS):
    return checked(folder, llm.generate(prompts, params, use_tqdm=False))


def chat_llm(folder, scratch, path, **template):
    return make_llm(write_text_model(folder, scratch, **template), path, skip_tokenizer_init=False)


def plain_image(shade):
    return np.full((30, 30, 3), shade, np.uint8)


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("kind", ["bamba", "mamba2", "llama"])
def test_a_raw_stem_is_reused_by_the_third_request(checkpoint, kind, path):
    llm = make_llm(checkpoint(kind), path)
    hits = [run(llm, checkpoint(kind), [prompt])[0] for prompt in with_one_stem(300, 3)]
    assert hits[0] == 0 and 300 - REACH < hits[2] <= 300
    assert counters(llm)["prefix_cache_hits"] == sum(hits)
    assert counters(llm)["prefix_cache_queries"] == 3 * 370


def test_a_batch_computes_its_stem_once(folder, path):
    first, *others = run(make_llm(folder, path), folder, with_one_stem(200, 4))
    assert first == 0 and all(200 - REACH < hit <= 200 for hit in others)


def test_choices_compute_their_prompt_once(folder, path):
    params = SamplingParams(n=3, seed=1, max_tokens=6, ignore_eos=True)
    llm, cold = make_llm(folder, path), make_llm(folder, path, enable_prefix_caching=False)
    ours, expected = (it.generate(random_prompts(90), params, False)[0] for it in (llm, cold))
    assert ours.outputs == expected.outputs
    assert counters(llm)["prefix_cache_hits"] == 2 * 89


def test_a_system_prompt_is_reused_on_its_second_sighting(folder, tmp_path, path):
    llm, system = chat_llm(folder, tmp_path, path), said("system", "Be brief. " * 20)
    questions = "Why? " * 20, "How? " * 20
    results = [llm.chat([system, said("user", it)], PARAMS, False)[0] for it in questions]
    first, second = checked(folder, results)
    assert first == 0 and second >= 200


def test_a_template_that_rewrites_history_keeps_the_whole_messages(folder, tmp_path, path):
    llm = chat_llm(folder, tmp_path, path, chat_template=FORGETS_THOUGHTS)
    asked = [said("user", "Why is the sky blue? " * 6)]
    llm.chat(asked, scored(40, prompt_logprobs=None), use_tqdm=False)
    history = [*asked, said("assistant", "<think>Hmm.</think>Light scatters."), said("user", "Oh?")]
    (hit,) = checked(folder, llm.chat(history, PARAMS, use_tqdm=False))
    assert hit >= len("user: " + asked[0]["content"])


@pytest.mark.parametrize(
    "drafts", ["none", *(pytest.param(it, marks=pytest.mark.slow) for it in DRAFTS)]
)
def test_an_answer_is_resumed_from_its_middle(checkpoint, tmp_path, path, drafts):
    folder = source = checkpoint("qwen3_next" if "head" in drafts else "bamba")
    config = {"none": None, "ngrams": ngrams(), "model": draft_model(source)}.get(drafts, mtp(2))
    if "head" in drafts:
        folder = with_draft_head(source, tmp_path, repeats=list(FEW_TOKENS["logit_bias"]))
    if "pipeline" not in drafts:
        llm = make_llm(folder, path, speculative_config=config)
    elif path.get("device") == "cpu":
        llm = split_llm(folder, 1, pipeline_parallel_size=2, speculative_config=config)
    else:
        pytest.skip("ranks that are threads can't capture graphs")
    snapshot_answers(llm, interval=8)
    params = SamplingParams(max_tokens=30, ignore_eos=True, **FEW_TOKENS)
    (first,) = llm.generate(random_prompts(20), params, use_tqdm=False)
    answered = first.prompt_token_ids + first.outputs[0].token_ids
    cuts = [{"prompt_token_ids": [*answered[:length], 9]} for length in (42, 47)]
    hits = run(llm, source, cuts, scored(2, prompt_logprobs=None))
    assert 20 < hits[0] <= 42 and hits[0] <= hits[1] <= 47


def test_a_prompt_aborted_in_the_middle_and_sent_again(folder, path):
    llm, prompts = make_llm(folder, path, max_num_batched_tokens=40), random_prompts(200)
    sequence_ids = submit(llm, prompts, PARAMS)
    engine_of(llm).step()
    engine_of(llm).abort(sequence_ids)
    assert engine_of(llm).scheduler.in_flight
    assert run(llm, folder, prompts)[0] <= 80


def test_kv_without_a_state_is_no_hit(folder, path):
    """The first prompt's KV covers the second, but its only checkpoints are at its end."""
    llm, (whole,) = make_llm(folder, path), random_prompts(200)
    run(llm, folder, [whole])
    assert run(llm, folder, [{"prompt_token_ids": whole["prompt_token_ids"][:150]}]) == [0]
    longer = {"prompt_token_ids": whole["prompt_token_ids"][:180]}
    assert 150 - REACH < run(llm, folder, [longer])[0] <= 160


def test_a_preempted_request_resumes_from_what_it_left(folder, path):
    llm = make_llm(folder, path)
    preempt_at(llm, [130])
    steps = record_steps(llm)
    run(llm, folder, random_prompts(100), scored(40, prompt_logprobs=None))
    assert counters(llm)["num_preemptions"] == 1
    assert sum(len(chunk.token_ids) for step in steps for chunk in step.chunks) == 101


def test_scores_of_a_cached_prompt_are_complete(folder, path):
    llm, prompts = make_llm(folder, path), random_prompts(100)
    run(llm, folder, prompts)
    (result,) = llm.generate(prompts, scored(2), use_tqdm=False)
    assert len(result.prompt_logprobs) == 100 and checked(folder, [result]) == [0]


def test_salts_and_a_reset_keep_requests_apart(folder, path):
    llm, (prompt,) = make_llm(folder, path), random_prompts(100)
    salted = [prompt | {"cache_salt": salt} for salt in (None, "a", "b", "a", None)]
    assert [run(llm, folder, [each])[0] for each in salted] == [0, 0, 0, 99, 99]
    assert llm.reset_prefix_cache() and run(llm, folder, [prompt]) == [0]


def test_cached_pages_give_way(folder, path):
    llm = make_llm(folder, path, kv_cache_memory_bytes=2**19, max_model_len=256)
    prompts = random_prompts(*[200] * 8)
    for prompt in prompts:
        run(llm, folder, [prompt])
    assert run(llm, folder, prompts[:1]) == [0]
    assert counters(llm)["num_preemptions"] == counters(llm)["kv_cache_usage_perc"] == 0


def test_a_repeated_image_skips_the_tower_and_another_never_hits(checkpoint, path):
    llm, cold = (
        make_llm(checkpoint("mllama"), path, enable_prefix_caching=it) for it in (True, False)
    )
    encoded = record_encodings(llm)
    token_ids = [llm.image_token_id, *random_prompts(59)[0]["prompt_token_ids"]]
    first = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": plain_image(9)}}
    other_text = first | {"prompt_token_ids": [token_ids[0], *token_ids[:0:-1]]}
    other_image = first | {"multi_modal_data": {"image": plain_image(99)}}

    seen = []
    for each in (first, first, other_text, other_image, first | {"cache_salt": "a"}):
        ours, expected = (it.generate(each, PARAMS, use_tqdm=False)[0] for it in (llm, cold))
        assert ours.outputs[0].token_ids == expected.outputs[0].token_ids
        score = expected.outputs[0].cumulative_logprob
        assert ours.outputs[0].cumulative_logprob == pytest.approx(score, abs=1e-3)
        seen.append((len(encoded), ours.num_cached_tokens > 0))
    assert seen == [(1, False), (1, True), (1, False), (2, False), (3, False)]


def test_the_text_before_an_image_is_shared_with_prompts_that_have_none(checkpoint, path):
    llm, cold = (
        make_llm(checkpoint("mllama"), path, enable_prefix_caching=it) for it in (True, False)
    )
    (text,) = random_prompts(80)
    token_ids = text["prompt_token_ids"]
    with_image = {
        "prompt_token_ids": [*token_ids[:70], llm.image_token_id, *token_ids[70:]],
        "multi_modal_data": {"image": plain_image(9)},
    }
    llm.generate(text, PARAMS, use_tqdm=False)
    ours, expected = (it.generate(with_image, PARAMS, use_tqdm=False)[0] for it in (llm, cold))
    assert 70 - REACH < ours.num_cached_tokens <= 70
    assert ours.outputs[0].token_ids == expected.outputs[0].token_ids
    score = expected.outputs[0].cumulative_logprob
    assert ours.outputs[0].cumulative_logprob == pytest.approx(score, abs=1e-3)


def test_a_repeated_source_skips_the_encoder(checkpoint, path):
    llm = make_llm(checkpoint("bart"), path)
    encoded = record_encodings(llm)
    first, second = (llm.generate(random_prompts(30), PARAMS, use_tqdm=False)[0] for _ in range(2))
    assert first.outputs[0].token_ids == second.outputs[0].token_ids and len(encoded) == 1
