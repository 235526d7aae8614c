"""A request that fails while it runs fails alone, and leaves nothing behind."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stateline import LLM, InvalidArgumentError, SamplingParams
from stateline import StructuredOutputsParams as Form
from tests.api.text_model import SMALL, write_text_model
from tests.checkpoints import edit_config
from tests.engine.parity import (
    FAST_PATHS,
    assert_matches_oracle,
    counters,
    draft_model,
    make_llm,
    ngrams,
    scored,
)

# It compiles, but its third letter leaves more ways open than the matcher will follow.
AMBIGUOUS = 'start: "ab" x\nx: ' + " | ".join(f'"c" "{i}"' for i in range(3000))
POISON, WEIGHTS = 200, "model.safetensors"
STEM = list(range(1, 51))
POISONED, CLEAN = ({"prompt_token_ids": [*STEM, last]} for last in (POISON, 9))
PARAMS = scored(4, prompt_logprobs=None, logit_bias={POISON: -100})


def write_poisoned_model(checkpoint, folder):
    """One row of its embedding is NaN."""
    write_text_model(checkpoint("bamba"), folder)
    weights = load_file(folder / WEIGHTS)
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(weights, folder / WEIGHTS)
    return folder


@pytest.fixture(scope="module")
def poisoned_model(checkpoint, tmp_path_factory):
    return write_poisoned_model(checkpoint, tmp_path_factory.mktemp("poisoned"))


@pytest.mark.parametrize("path", FAST_PATHS[:2])
@pytest.mark.parametrize("together", [False, True])
def test_a_nan_fails_its_own_request_and_no_other(poisoned_model, path, together, caplog):
    llm = make_llm(poisoned_model, path)
    if together:
        bad, good = llm.generate([POISONED, CLEAN], PARAMS)
    else:
        (bad,), (good,) = (llm.generate(prompt, PARAMS) for prompt in (POISONED, CLEAN))
    (output,) = bad.outputs
    assert (output.finish_reason, output.token_ids, bad.finished) == ("error", [], True)
    assert "NaN" in output.stop_reason and output.stop_reason in caplog.text
    assert counters(llm)["request_success"] == 1 and counters(llm)["kv_cache_usage_perc"] == 0
    (again,), (cached,) = (llm.generate(CLEAN, PARAMS) for _ in range(2))
    assert cached.num_cached_tokens == len(STEM)
    assert_matches_oracle(poisoned_model, [good, again, cached])


@pytest.mark.parametrize("path", FAST_PATHS[:2])
@pytest.mark.parametrize(
    "arguments", [{}, {"enable_prefix_caching": False}, {"speculative_config": ngrams()}]
)
def test_a_nan_in_mid_answer_keeps_the_tokens_before_it(poisoned_model, path, arguments):
    llm = make_llm(poisoned_model, path, **arguments)
    penalised = {"frequency_penalty": 2, "logit_bias": {5: 100, POISON: 85}, "temperature": 0}
    bad, good = llm.generate([CLEAN] * 2, [SamplingParams(max_tokens=40, **penalised), PARAMS])
    *before, last = bad.outputs[0].token_ids
    assert (set(before), last, bad.outputs[0].finish_reason) == ({5}, POISON, "error")
    assert_matches_oracle(poisoned_model, [good])


def test_a_nan_in_a_rejected_draft_fails_nothing(poisoned_model, checkpoint, tmp_path):
    """This draft model, whose head is all zeros but for one row, always proposes the poison."""
    weights = load_file(shutil.copytree(checkpoint("llama"), tmp_path / "draft") / WEIGHTS)
    weights["model.embed_tokens.weight"].fill_(1e4)
    weights["model.norm.weight"].fill_(1)
    weights["lm_head.weight"] = torch.zeros_like(weights["model.embed_tokens.weight"])
    weights["lm_head.weight"][POISON] = 1
    save_file(weights, tmp_path / "draft" / WEIGHTS)
    drafts = draft_model(edit_config(tmp_path / "draft", tie_word_embeddings=False))
    llm = make_llm(poisoned_model, enable_prefix_caching=False, speculative_config=drafts)
    (result,) = llm.generate(CLEAN, PARAMS)
    assert result.outputs[0].finish_reason == "length"
    assert_matches_oracle(poisoned_model, [result])


def test_a_scored_prompt_never_reports_a_nan(poisoned_model):
    llm = make_llm(poisoned_model, max_num_batched_tokens=16)
    (result,) = llm.generate({"prompt_token_ids": [*STEM, POISON, *STEM]}, scored(1))
    assert result.outputs[0].finish_reason == "error"
    assert len(result.prompt_logprobs) == 49
    assert all(each.logprob <= 0 for at in result.prompt_logprobs[1:] for each in at.values())


def test_a_grammar_that_fails_while_it_runs_ends_only_its_request(text_model):
    llm, plain = LLM(text_model, **SMALL), SamplingParams(max_tokens=9, ignore_eos=True)
    dead_end = SamplingParams(structured_outputs=Form(grammar='start: "a" "b" <[999999]>'))
    endless = SamplingParams(max_tokens=99, structured_outputs=Form(grammar=AMBIGUOUS))
    good, bad = llm.generate(["Hi", "Hi"], [plain, endless])
    assert (good.outputs[0].finish_reason, bad.outputs[0].finish_reason) == ("length", "error")
    assert "grammar" in bad.outputs[0].stop_reason
    before = counters(llm)["prefix_cache_queries"]
    with pytest.raises(InvalidArgumentError, match="can't be compiled"):
        llm.generate(["Hi", "Hi"], [plain, dead_end])
    assert counters(llm)["prefix_cache_queries"] == before
