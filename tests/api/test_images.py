import json
import shutil

import pytest

from stateline import LLM, InvalidArgumentError, ModelLoadError, SamplingParams
from tests.api.image_model import MARK, write_image_model
from tests.api.text_model import SMALL
from tests.encoders import picture
from tests.frontend.test_images import data_url, saved
from tests.frontend.tiny_tokenizers import BOS, END_OF_TURN

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
CAT, DOG = picture(30, 20), picture(9, 40, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("image_model"))


@pytest.fixture(scope="module")
def seeing(folder):
    return LLM(folder, **SMALL, limit_mm_per_prompt={"image": 2})


def with_ids(token_ids, images):
    return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}}


def answer(llm, prompt):
    return llm.generate(prompt, GREEDY)[0].outputs[0]


@pytest.mark.parametrize(
    ("text", "token_ids"),
    [("<|image|>Hi", [BOS, MARK, *b"Hi"]), ("<|image|><s>Hi", [MARK, BOS, *b"Hi"])],
)
def test_a_text_prompt_has_one_bos_and_equals_its_ids(seeing, text, token_ids):
    (result,) = seeing.generate({"prompt": text, "multi_modal_data": {"image": CAT}}, GREEDY)
    assert result.prompt_token_ids == token_ids
    assert result.outputs[0] == answer(seeing, with_ids(token_ids, [CAT]))
    assert seeing.image_token_id == MARK


def test_a_chats_images_keep_their_order(seeing):
    url = {"type": "image_url", "image_url": {"url": data_url(saved(CAT))}}
    messages = [
        {"role": "user", "content": [url, {"type": "text", "text": "A"}]},
        {"role": "assistant", "content": "B"},
        {"role": "user", "content": [{"type": "image_pil", "image_pil": DOG}]},
    ]
    (result,) = seeing.chat(messages, GREEDY)
    token_ids = [BOS, MARK, *b"A", END_OF_TURN, *b"B", END_OF_TURN, MARK, END_OF_TURN]
    assert result.prompt_token_ids == token_ids
    assert result.outputs[0] == answer(seeing, with_ids(token_ids, [CAT, DOG]))
    assert result.outputs[0] != answer(seeing, with_ids(token_ids, [DOG, CAT]))


def test_every_choice_sees_the_image(seeing):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, n=2)
    (result,) = seeing.generate(with_ids([MARK, 1], CAT), params)
    expected = answer(seeing, with_ids([MARK, 1], CAT)).token_ids
    assert [output.token_ids for output in result.outputs] == [expected] * 2


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        (with_ids([MARK, MARK], CAT), r"1 image\(s\) and 2 image token"),
        (with_ids([1], CAT), r"1 image\(s\) and 0 image token"),
        ("<|image|>", r"0 image\(s\) and 1 image token"),
        (with_ids([MARK] * 3, [CAT] * 3), "limit is 2.*limit_mm_per_prompt"),
        (with_ids([MARK, MARK + 1], CAT), "outside the model's vocabulary"),
        (with_ids([MARK, MARK], [CAT, b"junk"]), "Prompt 1's image 1 is damaged"),
        ({"prompt": "Hi", "multi_modal_data": {"video": CAT}}, "'video'"),
        ({"prompt": "Hi", "multi_modal_data": CAT}, "multi_modal_data must be"),
        ({"encoder_prompt": "Hi"}, "no encoder for text"),
    ],
)
def test_a_bad_prompt_is_refused(seeing, prompt, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        seeing.generate(["Fine", prompt], GREEDY)


def test_a_text_model_refuses_an_image_by_name(llm):
    message = {"role": "user", "content": [{"type": "image_pil", "image_pil": CAT}]}
    with pytest.raises(InvalidArgumentError, match="BambaForCausalLM on text only"):
        llm.chat([message], GREEDY)
    assert llm.image_token_id is None


def test_a_limit_of_zero_leaves_text(folder, seeing):
    blind = LLM(folder, **SMALL, limit_mm_per_prompt={"image": 0})
    assert answer(blind, "Hi").token_ids == answer(seeing, "Hi").token_ids
    with pytest.raises(InvalidArgumentError, match="text only, since limit_mm_per_prompt"):
        answer(blind, with_ids([MARK], CAT))


def test_images_need_the_preprocessors_settings_in_either_file(folder, seeing, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "preprocessor_config.json").read_text())
    (tmp_path / "preprocessor_config.json").unlink()
    prompt = with_ids([MARK, 1], CAT)
    with pytest.raises(ModelLoadError, match=r"no preprocessor_config\.json"):
        answer(LLM(tmp_path, **SMALL), prompt)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert answer(LLM(tmp_path, **SMALL), prompt) == answer(seeing, prompt)


def test_an_eos_in_text_config_counts(folder, seeing):
    prompt = {"prompt_token_ids": [1, 2]}
    first = answer(seeing, prompt).token_ids[0]
    overrides = {"text_config": {"eos_token_id": [first]}}
    llm = LLM(folder, **SMALL, skip_tokenizer_init=True, hf_overrides=overrides)
    (output,) = llm.generate(prompt, SamplingParams(temperature=0))[0].outputs
    assert (output.token_ids, output.finish_reason) == ([first], "stop")
