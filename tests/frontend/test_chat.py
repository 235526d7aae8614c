import pytest

from stateline import LLM, InvalidArgumentError, SamplingParams
from tests.api.image_model import write_image_model
from tests.api.text_model import SMALL
from tests.encoders import picture
from tests.frontend.tiny_model import render
from tests.frontend.tiny_tokenizers import BOS, END_OF_TURN

HELLO = [{"role": "user", "content": "Hi"}]


def test_the_templates_bos_is_not_doubled(byte_llm):
    result = render(byte_llm, HELLO)
    assert result.prompt == "<s>user: Hi<|end|>assistant:"
    assert result.prompt_token_ids == [BOS, *b"user: Hi", END_OF_TURN, *b"assistant:"]


def test_tools_and_keywords_reach_the_template(byte_llm):
    result = render(
        byte_llm, HELLO, tools=[{"name": "add"}], chat_template_kwargs={"greeting": "Yo"}
    )
    assert result.prompt.startswith("<s>Yo[add]user")


def test_text_parts_are_joined(byte_llm):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    result = render(byte_llm, [{"role": "user", "content": parts}])
    assert "user: a\nb<|end|>" in result.prompt


def test_the_last_message_can_be_continued(byte_llm):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    result = render(byte_llm, begun, add_generation_prompt=False, continue_final_message=True)
    assert result.prompt.endswith("assistant: Well")


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        ("Hi", {}, "messages must be a list"),
        ([], {}, "empty"),
        ([HELLO, []], {}, "empty"),
        (["Hi"], {}, "A message must be a dict"),
        ([{"content": "Hi"}], {}, "role"),
        ([{"role": "user"}], {}, "content"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], {}, "'video_url' isn't supported"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, '"url": "data:'),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "A part of a message"),
        ([{"role": "robot", "content": "Hi"}], {}, "No robots"),
        (HELLO, {"chat_template": "{% if %}"}, "chat template"),
        (HELLO, {"chat_template": "/path/t.jinja"}, "Jinja source"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "t.jinja"}}, "Jinja source"),
        (HELLO, {"tools": "add"}, "tools"),
        (HELLO, {"chat_template_kwargs": ["a"]}, "chat_template_kwargs"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt=False"),
    ],
)
def test_bad_conversations_are_refused(byte_llm, messages, options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        byte_llm.chat(messages, **options)


def test_a_base_model_needs_to_be_given_a_template(piece_llm):
    with pytest.raises(InvalidArgumentError, match="no chat template"):
        render(piece_llm, HELLO)
    result = render(piece_llm, HELLO, template="{{messages[0].content}}")
    assert result.prompt == "Hi"


def test_one_of_several_templates_can_be_named(byte_llm, monkeypatch):
    monkeypatch.setattr(byte_llm.get_tokenizer(), "chat_template", {"terse": "{{ 1 + 1 }}"})
    assert render(byte_llm, HELLO, template="terse").prompt == "2"


def test_tools_that_the_template_ignores_get_one_warning(byte_llm, caplog):
    tools = [{"name": "add"}]
    render(byte_llm, HELLO, tools=tools)
    assert not caplog.messages
    for _ in range(2):
        render(byte_llm, HELLO, tools=tools, template="{{ 'No use' }}")
    (warning,) = caplog.messages
    assert "doesn't use tools" in warning


def showing(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}]}]


def test_transformers_image_part_takes_a_picture(tmp_path):
    llm, image = LLM(write_image_model(tmp_path), **SMALL), picture(3, 2)
    vllms = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}]
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    given, expected, other = (
        llm.reset_prefix_cache() and llm.chat(each, params)[0].outputs[0].cumulative_logprob
        for each in (showing(image), vllms, showing(picture(2, 3)))
    )
    assert given == expected != other


@pytest.mark.parametrize("place", ["cat.png", "https://images.invalid/cat.png"])
def test_transformers_image_part_takes_no_path_or_url(byte_llm, place):
    with pytest.raises(InvalidArgumentError, match="not a path or a URL"):
        render(byte_llm, showing(place))
