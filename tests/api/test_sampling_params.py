import math

import numpy as np
import pytest

from stateline import InvalidArgumentError, SamplingParams, UnsupportedArgumentError

BAD_VALUES = {
    "n": [0, 1.5, True, None],
    "temperature": [-0.1, math.nan, math.inf, 10**400, "1", True, None],
    "top_p": [0, 1.01, math.nan],
    "top_k": [-2, 1.0, 2**31],
    "min_p": [-0.1, 1.1],
    "seed": [1.5, "1"],
    "max_tokens": [0, -1, 2.0],
    "min_tokens": [-1, 17],
    "stop": ["", [""], [1], 1],
    "stop_token_ids": [1, [-1], ["1"], "1"],
    "ignore_eos": ["false", 1],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, math.inf],
    "logit_bias": [[1], {-1: 0}, {"one": 0}, {1: math.nan}, {1: 101}],
    "logprobs": [-2, True],
    "prompt_logprobs": [-2],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD_VALUES.items() for value in values]
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        SamplingParams(**{name: value})


def test_defaults_are_vllms():
    params = SamplingParams()
    assert (params.n, params.temperature, params.top_p, params.top_k) == (1, 1.0, 1.0, 0)
    assert (params.max_tokens, params.stop, params.stop_token_ids) == (16, [], [])


def test_values_are_made_plain():
    params = SamplingParams(
        temperature=1e-7, stop="end", seed=-1, stop_token_ids=np.array([3]), top_p=np.float32(0.5)
    )
    assert params == SamplingParams(temperature=0, stop=["end"], stop_token_ids=[3], top_p=0.5)
    assert (type(params.stop_token_ids[0]), type(params.top_p)) == (int, float)


def test_stop_strings_need_text():
    with pytest.raises(InvalidArgumentError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(UnsupportedArgumentError, match=r"'temprature'.*'temperature'"):
        SamplingParams(temprature=0)


@pytest.mark.parametrize(
    ("name", "harmless", "refused"),
    [("guided_decoding", None, {"regex": "a"}), ("best_of", 1, 2), ("extra_args", {}, {"a": 1})],
)
def test_other_vllm_fields_may_only_ask_for_what_happens(name, harmless, refused):
    assert SamplingParams(**{name: harmless}) == SamplingParams()
    with pytest.raises(UnsupportedArgumentError, match=name):
        SamplingParams(**{name: refused})


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], logit_bias={1: 1})
    clone = params.clone()
    params.stop.append("b")
    params.logit_bias[2] = 1
    assert (clone.stop, clone.logit_bias) == (["a"], {1: 1})
