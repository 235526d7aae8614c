"""Real prompts to real weights."""

import pytest

from stateline import LLM, SamplingParams

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def smollm2():
    return LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_num_seqs=2, device="cpu")


def test_a_question_is_answered_and_the_answer_ends(smollm2):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    output = smollm2.chat(question, SamplingParams(temperature=0, max_tokens=64))[0].outputs[0]
    assert "Paris" in output.text
    assert output.finish_reason == "stop"
    assert output.token_ids[-1] == smollm2.get_tokenizer().eos_token_id


def test_a_stop_string_cuts_a_continuation(smollm2):
    params = SamplingParams(temperature=0, stop=", 7")
    assert smollm2.generate("1, 2, 3, 4,", params)[0].outputs[0].text == " 5, 6"
