"""Qwen3.5's images in chats, over HTTP and offline."""

import os
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from stateline import LLM, SamplingParams
from stateline.entrypoints.server.generation import admission
from stateline.entrypoints.server.http_errors import HTTPError
from stateline.frontend.prompts import Prompt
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


def test_the_responses_and_messages_apis_show_the_model_what_a_chat_does(seeing):
    """Cache keys cover the pixels, so a hit past an image shows that it is the same one."""
    url, text = image(20, 12)["image_url"]["url"], "What is this?"
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    chat = {"messages": showing(image(20, 12), text), "max_tokens": 1}
    tokens = seeing.send("/v1/chat/completions", chat)[1]["usage"]["prompt_tokens"]
    assert tokens == 15 + 2 + len(text) + 1

    parts = {"type": "input_image", "image_url": url}, {"type": "input_text", "text": text}
    _, reply = seeing.send("/v1/responses", {"input": showing(*parts), "max_output_tokens": 1})
    assert reply["usage"]["input_tokens"] == tokens
    assert reply["usage"]["input_tokens_details"]["cached_tokens"] > 17

    body = {
        "messages": showing({"type": "image", "source": source}, {"type": "text", "text": text})
    }
    assert seeing.send("/v1/messages/count_tokens", body) == (200, {"input_tokens": tokens})
    usage = seeing.send("/v1/messages", body | {"max_tokens": 1})[1]["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == tokens
    assert usage["cache_read_input_tokens"] > 17


def test_an_agents_screenshots_follow_their_calls_in_both_apis(seeing):
    """The results come in reverse, after an answer that spells the image's placeholder."""
    urls = {"a": image(8, 12)["image_url"]["url"], "b": image(16, 8)["image_url"]["url"]}
    said = {"role": "assistant", "content": MARKS[1]}
    calls = [{"id": it, "function": {"name": "look"}} for it in urls]
    results = [
        {"role": "tool", "tool_call_id": it, "content": [{"type": "image_url", "image_url": url}]}
        for it, url in urls.items()
    ]
    chat = {"messages": [said | {"tool_calls": calls}, *results], "max_tokens": 1}
    tokens = seeing.send("/v1/chat/completions", chat)[1]["usage"]["prompt_tokens"]
    assert tokens == len(MARKS[1]) + (6 + 2) + (8 + 2) + 3

    items = [
        {"type": "function_call", "call_id": it, "name": "look", "arguments": ""} for it in urls
    ]
    blocks = [{"type": "tool_use", "id": it, "name": "look"} for it in urls]
    answers = []
    for it, url in reversed(urls.items()):
        output = [{"type": "input_image", "image_url": url}]
        items.append({"type": "function_call_output", "call_id": it, "output": output})
        content = [{"type": "image", "source": {"type": "url", "url": url}}]
        answers.append({"type": "tool_result", "tool_use_id": it, "content": content})
    _, reply = seeing.send("/v1/responses", {"input": [said, *items], "max_output_tokens": 1})
    assert reply["usage"]["input_tokens_details"]["cached_tokens"] == tokens - 1
    turns = [said, {"role": "assistant", "content": blocks}, *showing(*answers)]
    _, reply = seeing.send("/v1/messages", {"messages": turns, "max_tokens": 1})
    assert reply["usage"]["cache_read_input_tokens"] == tokens - 1


def test_the_queue_bounds_its_decoded_images(folder, monkeypatch):
    """There is room for two of the small ones, each of 1,152 bytes of pixels."""
    monkeypatch.setattr(admission, "free_host_bytes", lambda: 8 * 2400)
    engine = SimpleNamespace(open_sequences=0, running=nullcontext)
    queue, inputs = admission.AdmissionController(engine, 8), LLM(folder, **SMALL)._engine.inputs

    def running(images):
        prompt = Prompt(None, [1, *[PAD] * images], (picture(24, 16),) * images)
        return queue.running(admission.ClientId(None, None), inputs.process([prompt], None))

    refused = partial(pytest.raises, HTTPError, match="full, at .* of decoded images")
    with running(3), running(0), refused(), running(1):  # only the last is refused
        pass
    with running(1), running(1), refused(), running(1):
        pass


@pytest.mark.parametrize(
    ("path", "key", "kind"),
    [("/v1/responses", "input", "input_video"), ("/v1/messages", "messages", "video")],
)
def test_the_other_apis_refuse_video_by_name(seeing, path, key, kind):
    status, reply = seeing.send(path, {key: showing({"type": kind}), "max_tokens": 1})
    assert status == 400 and kind in reply["error"]["message"]


@pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED")
def test_qwens_template_takes_a_tools_image_and_the_next_turn_reuses_it(folder):
    template = Path(os.environ["STATELINE_SHARED"], "templates", "qwen3_6.jinja").read_text()
    call = {"function": {"name": "screenshot", "arguments": {}}}
    messages = [
        *showing("Compare", image(8, 20)),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": [image(24, 16)]},
    ]
    llm = LLM(folder, **SMALL | {"max_model_len": 512})
    ask = partial(llm.chat, sampling_params=SamplingParams(max_tokens=1), chat_template=template)
    (first,) = ask(messages)
    runs = [len(list(run)) for token, run in groupby(first.prompt_token_ids) if token == PAD]
    assert runs == [10, 24]
    (second,) = ask([*messages, {"role": "assistant", "content": "Alike."}])
    assert second.num_cached_tokens > first.prompt_token_ids.index(CLOSING) + 24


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
