"""`bad_words` and `allowed_token_ids`. tests/together has them beside every other feature."""

import pytest

from stateline import LLM, InvalidArgumentError, SamplingParams
from tests.api.text_model import SMALL
from tests.engine.parity import counters, ngrams

PREFERENCES = {ord("a"): 90, ord("b"): 60, ord("c"): 30}


def answer(llm, prompt="Hi", **options):
    params = SamplingParams(temperature=0, max_tokens=12, logit_bias=PREFERENCES, **options)
    plain = SamplingParams(temperature=0, max_tokens=12, logit_bias=PREFERENCES)
    beside, result = llm.generate([prompt, prompt], [plain, params], use_tqdm=False)
    assert beside.outputs[0].text == "a" * 12
    return result.outputs[0].text


CASES = [
    ({"bad_words": ["a"]}, "b" * 12),
    ({"bad_words": [" a", "bb"]}, "bc" * 6),
    ({"bad_words": ["aaaa"]}, "aaab" * 3),
    ({"bad_words": ["aaa", "aab", "ca"]}, "aacb" * 3),
    ({"allowed_token_ids": [ord("c"), ord("z")]}, "c" * 12),
    ({"allowed_token_ids": [ord("b"), ord("z")], "bad_words": ["bb"]}, "bz" * 6),
    ({"allowed_token_ids": [ord("b")], "bad_words": ["bb"]}, "b" * 12),  # nothing else is left
]


@pytest.mark.parametrize(("options", "text"), CASES)
def test_the_best_token_that_is_allowed_is_drawn(llm, options, text):
    assert answer(llm, **options) == text


def test_words_are_matched_in_the_output_and_through_drafts(text_model):
    llm = LLM(text_model, **SMALL, speculative_config=ngrams())
    for options, text in CASES:
        assert answer(llm, f"{text}aaaaaaaa", **options) == text
    assert counters(llm)["spec_decode_num_accepted_tokens"] > 50


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"bad_words": "word"}, "a list of strings"),
        ({"bad_words": [""]}, "non-empty"),
        ({"bad_words": ["a"] * 129}, "at most 128"),
        ({"bad_words": ["a" * 40]}, "at most 32"),
        ({"allowed_token_ids": []}, "at least one"),
        ({"allowed_token_ids": [256]}, "vocabulary"),
        ({"allowed_token_ids": [ord("a")], "bad_words": ["a"]}, "bans all"),
    ],
)
def test_bad_bans_are_refused(llm, options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        answer(llm, **options)
