"""Sliding windows as a kind of memory: what they cost, and reuse and drafts across their edge."""

import shutil

import pytest

from tests.checkpoints import edit_config, random_prompts
from tests.draft_heads import with_draft_head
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
from tests.families import families, slow_unless
from tests.internals import engine_of, record_steps
from tests.verify.faults import run_verify

on_both_paths = pytest.mark.parametrize("path", FAST_PATHS[:2])
PAGE = 16 * 2 * 2 * 2 * 32 * 4  # of the tiny Mistral, whose window of 20 takes two
UNSCORED_PROMPT = {"prompt_logprobs": None}


def generate(llm, prompts, tokens, **options):
    return llm.generate(prompts, scored(tokens, **options), use_tqdm=False)


def with_window(source, folder, window):
    shutil.copytree(source, folder)
    return edit_config(folder, sliding_window=window)


@on_both_paths
def test_a_sequence_of_any_length_runs_in_one_windows_pages(checkpoint, path):
    llm = make_llm(checkpoint("mistral"), path, kv_cache_memory_bytes=2 * PAGE)
    assert llm.facts.max_model_len == 2048
    assert_matches_oracle(checkpoint("mistral"), generate(llm, random_prompts(200), 20))


def test_a_short_sequence_takes_only_the_pages_that_it_fills(checkpoint, tmp_path):
    folder = with_window(checkpoint("mistral"), tmp_path / "model", 160)
    llm = make_llm(folder, kv_cache_memory_bytes=10 * PAGE)
    steps = record_steps(llm)
    assert_matches_oracle(folder, generate(llm, random_prompts(9, 12, 14, 3), 15))
    assert len(steps) == 15  # so all four ran together, and grew


def test_windows_that_outgrow_the_arena_are_preempted(checkpoint, tmp_path):
    folder = with_window(checkpoint("mistral"), tmp_path / "model", 48)
    llm = make_llm(folder, kv_cache_memory_bytes=4 * PAGE)
    assert_matches_oracle(folder, generate(llm, random_prompts(9, 12), 50))
    assert counters(llm)["num_preemptions"]


def test_the_length_is_cut_if_a_whole_window_does_not_fit(checkpoint):
    assert make_llm(checkpoint("mistral"), kv_cache_memory_bytes=PAGE).facts.max_model_len == 16


def test_a_window_that_no_sequence_outgrows_is_plain_kv(checkpoint):
    for length, window in (20, 0), (21, 20):
        llm = make_llm(checkpoint("mistral"), max_model_len=length)
        assert llm.facts.sliding_window == window
        assert bool(engine_of(llm).scheduler.pool.layout.page_tokens) == (not window)


@on_both_paths
@pytest.mark.parametrize("kind", ["mistral", pytest.param("qwen2", marks=pytest.mark.slow)])
def test_a_prefix_is_reused_before_at_and_past_the_windows_edge(checkpoint, kind, path):
    llm = make_llm(checkpoint(kind), path)
    (whole,) = random_prompts(90)
    for length in 17, 20, 21, 32, 33, 70:
        llm.reset_prefix_cache()
        stem = whole["prompt_token_ids"][:length]
        generate(llm, {"prompt_token_ids": [*stem, 1]}, 25)  # which overwrites its own window
        results = generate(llm, {"prompt_token_ids": [*stem, 2, 3]}, 3, **UNSCORED_PROMPT)
        assert results[0].num_cached_tokens == length
        assert_matches_oracle(checkpoint(kind), results)


@on_both_paths
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_are_taken_back_across_the_windows_edge(checkpoint, path, method):
    """The draft model has a window of another size."""
    config = ngrams(6) if method == "ngram" else draft_model(checkpoint("mistral"), 3)
    llm = make_llm(checkpoint("qwen2"), path, speculative_config=config)
    results = generate(llm, random_prompts(11, 30), 30, **FEW_TOKENS)
    later = [
        {"prompt_token_ids": [*r.prompt_token_ids, *r.outputs[0].token_ids, 1]} for r in results
    ]
    results += generate(llm, later, 4, **UNSCORED_PROMPT)
    assert_matches_oracle(checkpoint("qwen2"), results)
    counts = counters(llm)
    assert 0 < counts["spec_decode_num_accepted_tokens"] < counts["spec_decode_num_draft_tokens"]
    assert results[-1].num_cached_tokens >= 59


OLDER = ("bamba", "jamba", "llama", "nemotron", "nemotron_h", "zamba2")


@on_both_paths
@pytest.mark.parametrize("kind", [pytest.param(k, marks=slow_unless(k == "bamba")) for k in OLDER])
def test_any_models_config_may_set_a_window(checkpoint, tmp_path, kind, path):
    folder = with_window(checkpoint(kind), tmp_path / "model", 11)
    llm = make_llm(folder, path, max_num_batched_tokens=30)
    assert llm.facts.sliding_window == 11
    assert_matches_oracle(folder, generate(llm, random_prompts(45, 3), 12))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mllama"])
def test_verify_gives_transformers_the_window_that_it_would_ignore(checkpoint, kind):
    overrides = {"sliding_window": 11}
    if kind == "llama":
        overrides["layer_types"] = ["sliding_attention", "full_attention"]
    report = run_verify(checkpoint(kind), "float32", hf_overrides=overrides)
    assert report.verdict == "match" and "sliding_window" in report.corrections[-1]


@pytest.mark.slow
@on_both_paths
def test_a_draft_head_keeps_to_the_window(tmp_path, path):
    plain = families()["qwen3_next"].write(tmp_path / "plain")
    folder = with_draft_head(plain, tmp_path / "with-head")
    edit_config(folder, ("layer_types",), sliding_window=11, full_attention_interval=2)
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    report = run_verify(
        folder, "float32", speculative_config=speculation, device=path.get("device", "cuda")
    )
    assert report.verdict == "match"
    assert [check.verdict for check in report.checks if "head" in check.name] == ["match"]
