"""With `batch_invariant`, a request keeps its bits whichever options it and its neighbours have."""

from random import Random

import pytest

from tests.engine.parity import counters, draft_model, ngrams
from tests.frontend.tiny_tokenizers import write_byte_tokenizer
from tests.internals import preempt_at
from tests.invariance.test_same_bits import DTYPES, PATHS, scenario_of
from tests.invariance.traffic import PLAIN, generate
from tests.together.features import FEATURES
from tests.together.scenario import new_request

COMBINABLE = ("sampling", "n", "penalties", "prompt logprobs")
OTHERS = (
    "stop strings",
    "stop tokens",
    "grammar",
    "thinking budget",
    "bad words",
    "allowed tokens",
    "repeated image",
)
SAMPLING = {
    "seed": [0, -3, 2**40],
    "temperature": [0, 0.7, 1.3],
    "top_p": [1, 0.9],
    "min_p": [0, 0.05],
    "repetition_penalty": [1, 1.13],
}


def requests_with_options(scenario, rng, on_gpu):
    names = [it for it in COMBINABLE + OTHERS if FEATURES[it].possible(scenario.kind, on_gpu)]
    prompts = scenario.prompts(*rng.choices([1, 5, 17, 33, 70], k=len(names)))
    for name, prompt in zip(names, prompts, strict=True):
        request = new_request(prompt, 14, letters=rng.random() < 0.5)
        request.options |= {option: rng.choice(values) for option, values in SAMPLING.items()}
        for each in name, rng.choice(COMBINABLE):
            FEATURES[each].request(request, rng)
        yield request


def answer(result):
    choices = [(it.token_ids, it.text, it.cumulative_logprob, it.logprobs) for it in result.outputs]
    return choices, result.prompt_logprobs


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("kind", ["bamba", "bart", "mistral", "mllama", "qwen3_5_images"])
@pytest.mark.parametrize("path", PATHS)
def test_no_option_changes_a_bit(checkpoint, tmp_path, path, kind, mode):
    rng = Random(f"{kind}/{mode}")
    scenario = scenario_of(kind, checkpoint(kind), tmp_path, path, rng.choice(DTYPES))
    scenario.arguments |= {"tokenizer": write_byte_tokenizer(tmp_path), "logprobs_mode": mode}
    scenario.arguments["skip_tokenizer_init"] = False
    requests = list(requests_with_options(scenario, rng, on_gpu=path["kernels"] == "triton"))
    plain = scenario.start(**PLAIN)
    alone = [answer(*generate(scenario, plain, [request])) for request in requests]

    llm = scenario.start(
        max_num_batched_tokens=rng.choice([29, 512]),
        enable_prefix_caching=True,
        speculative_config=rng.choice([ngrams(), draft_model(scenario.folder)]),
    )
    preempt_at(llm, sorted(rng.randint(3, 20) for _ in range(6)))
    for order in slice(None), slice(None, None, -1):
        assert list(map(answer, generate(scenario, llm, requests[order]))) == alone[order]
    counted = counters(llm)
    assert counted["num_preemptions"] and counted["spec_decode_num_draft_tokens"]
