import pytest

from stateline import LLM, InvalidArgumentError, ModelLoadError, SamplingParams
from tests.api.text_model import SMALL, write_text_model
from tests.encoders import FORCED, START
from tests.frontend.tiny_tokenizers import BOS

GREEDY = SamplingParams(temperature=0, max_tokens=2)


@pytest.fixture(scope="module")
def bart(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    return LLM(write_text_model(checkpoint("bart"), folder, forced_bos_token_id=FORCED), **SMALL)


def test_a_plain_prompt_goes_to_the_encoder(bart):
    (result,) = bart.generate("Hi", GREEDY)
    assert (result.encoder_prompt, result.encoder_prompt_token_ids) == ("Hi", [BOS, *b"Hi"])
    assert (result.prompt, result.prompt_token_ids) == (None, [START, FORCED])


@pytest.mark.parametrize(
    ("begun", "token_ids"),
    [
        (None, [START, FORCED]),
        ("So", [START, FORCED, *b"So"]),
        ({"prompt_token_ids": [START]}, [START, FORCED]),
        ({"prompt_token_ids": [7, 8]}, [START, 7, 8]),
        ({"prompt_token_ids": [START, FORCED, 8]}, [START, FORCED, 8]),
    ],
)
def test_the_decoders_prompt_begins_with_the_start_token(bart, begun, token_ids):
    (result,) = bart.generate({"encoder_prompt": "Hi", "decoder_prompt": begun}, GREEDY)
    assert (result.encoder_prompt, result.prompt_token_ids) == ("Hi", token_ids)


def test_the_encoder_takes_as_many_tokens_as_it_has_positions(bart):
    (result,) = bart.generate({"prompt_token_ids": [7] * 1024}, GREEDY)
    assert len(result.outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("", "empty"),
        ({"prompt_token_ids": [7] * 1025}, "1025 tokens.*encoder takes 1024"),
        ({"prompt_token_ids": [256]}, "outside the model's vocabulary"),
        ({"encoder_prompt": "Hi", "decoder_prompt": "a" * 126}, "decoder_prompt has 128 tokens"),
        ({"encoder_prompt": "Hi", "prompt": "So"}, "doesn't take 'prompt'"),
        ({"decoder_prompt": "So"}, "decoder_prompt"),
        ({"prompt": "Hi", "multi_modal_data": {"image": b""}}, "text only"),
    ],
)
def test_a_bad_prompt_is_refused(bart, prompt, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        bart.generate(prompt, GREEDY)


def test_beam_search_is_reported_once_and_no_token_is_forced_unasked(checkpoint, tmp_path, caplog):
    settings = {"num_beams": 4, "no_repeat_ngram_size": 3, "min_length": 0}
    llm = LLM(write_text_model(checkpoint("bart"), tmp_path, **settings), **SMALL)
    assert llm.generate("Hi", GREEDY)[0].prompt_token_ids == [START]
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "num_beams=4 (beam search), no_repeat_ngram_size=3, which" in warning


def test_a_forced_token_outside_the_vocabulary_is_refused(checkpoint, tmp_path):
    with pytest.raises(ModelLoadError, match="forced_bos_token_id must be at most 255"):
        LLM(write_text_model(checkpoint("bart"), tmp_path, forced_bos_token_id=256), **SMALL)
