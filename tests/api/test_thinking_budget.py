"""The model is random and biased towards "a", so only the budget can close a think block."""

import re

import pytest
from transformers import AutoTokenizer

from stateline import LLM, SamplingParams
from stateline import StructuredOutputsParams as Form
from tests.api.text_model import SMALL
from tests.engine.parity import counters, ngrams
from tests.families import families
from tests.frontend.tiny_tokenizers import write_byte_tokenizer

pytest.importorskip("llguidance")


@pytest.fixture(scope="module", params=["one token", "spelt out"])
def llm(request, tmp_path_factory):
    """The closing tag is one token, or eight with drafts running across them."""
    folder = families()["bamba"].write(tmp_path_factory.mktemp("thinker"), vocab_size=260)
    tokenizer = AutoTokenizer.from_pretrained(write_byte_tokenizer(folder))
    if request.param == "spelt out":
        return LLM(folder, **SMALL, speculative_config=ngrams())
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return LLM(folder, **SMALL)


def answer(llm, prompt, **options):
    params = SamplingParams(temperature=0, max_tokens=24, logit_bias={ord("a"): 100}, **options)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].text


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_block_closes_at_its_budget(llm, budget):
    text = answer(llm, "Hi <think>\n", thinking_token_budget=budget)
    assert re.fullmatch("a" * budget + "</think>a+", text)
    assert counters(llm)["kv_cache_usage_perc"] == 0


@pytest.mark.parametrize(
    ("prompt", "budget"), [("Hi", 3), ("<think></think>", 3), ("<think>", -1), ("<think>", 24)]
)
def test_nothing_is_forced_unless_a_block_outlasts_its_budget(llm, prompt, budget):
    assert answer(llm, prompt, thinking_token_budget=budget) == "a" * 24


def test_a_call_that_opens_under_a_grammar_ends_the_thought(llm):
    form = Form(grammar='start: "<tool_call>\\n" /[a-z<>\\/]*/', tags=["<tool_call>"])
    text = answer(llm, "Hi <think>", thinking_token_budget=14, structured_outputs=form)
    assert text == "<tool_call>\n" + "a" * 12


def test_a_grammar_holds_the_answer_after_it(llm):
    form = Form(choice=["yes"], think_block="open")
    text = answer(llm, "Hi <think>", thinking_token_budget=4, structured_outputs=form)
    assert re.fullmatch(r"aaaa</think>\s*yes", text)
