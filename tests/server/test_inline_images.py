"""Qwen3.5's images in chats, over HTTP and offline."""

import pytest
from transformers import AutoTokenizer

from stateline import LLM, SamplingParams
from tests.api.text_model import SMALL
from tests.checkpoints import edit_config
from tests.encoders import picture
from tests.frontend.test_images import data_url, saved
from tests.frontend.tiny_tokenizers import END_OF_TURN, write_byte_tokenizer
from tests.qwen_images import write_seeing_qwen
from tests.server.running import ForkedServer

OPENING, PAD, CLOSING = range(256, 259)
MARKS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    f"{{{{ '{''.join(MARKS)}' if part.type == 'image' else part.text }}}}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("seeing_qwen"), TEMPLATE)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(MARKS), special_tokens=True)
    tokenizer.save_pretrained(folder)
    write_seeing_qwen("qwen3_5", folder, vocab_size=259)
    return edit_config(
        folder, image_token_id=PAD, vision_start_token_id=OPENING, vision_end_token_id=CLOSING
    )


@pytest.fixture(scope="module")
def seeing(folder, tmp_path_factory):
    with ForkedServer(tmp_path_factory.mktemp("log") / "log", folder, "--max-model-len", 128) as it:
        yield it


def showing(*parts):
    return [{"role": "user", "content": list(parts)}]


def image(width, height):
    return {"type": "image_url", "image_url": {"url": data_url(saved(picture(width, height)))}}


def test_a_chat_gets_the_offline_answer_and_its_usage_has_the_expansion(seeing, folder):
    messages = showing(image(24, 16), MARKS[1], image(8, 20))  # a spelt-out mark stays text
    params = {"temperature": 0, "max_tokens": 4}
    (result,) = LLM(folder, **SMALL).chat(messages, SamplingParams(logprobs=0, **params))
    first, second = ([OPENING, *[PAD] * tokens, CLOSING] for tokens in (24, 10))
    assert result.prompt_token_ids == [*first, *MARKS[1].encode(), *second, END_OF_TURN]

    body = {"messages": messages, "logprobs": True, **params}
    status, reply = seeing.send("/v1/chat/completions", body)
    assert status == 200 and reply["usage"]["prompt_tokens"] == len(result.prompt_token_ids)
    total = sum(token["logprob"] for token in reply["choices"][0]["logprobs"]["content"])
    assert total == pytest.approx(result.outputs[0].cumulative_logprob)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}], "video_url"),
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}], "damaged"),
        ([image(24, 16)] * 5, "maximum context length is 128"),
    ],
)
def test_a_bad_part_gets_400(seeing, parts, words):
    status, reply = seeing.send("/v1/chat/completions", {"messages": showing(*parts)})
    assert status == 400 and words in reply["error"]["message"]
