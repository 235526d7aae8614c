import pytest

from stateline import InvalidArgumentError
from stateline.frontend.chat.renderer import render_conversations
from tests.encoders import picture
from tests.frontend.tiny_tokenizers import BOS, END_OF_TURN

HELLO = [{"role": "user", "content": "Hi"}]


def test_the_templates_bos_is_not_doubled(byte_tokenizer):
    (prompt,) = render_conversations(HELLO, byte_tokenizer)
    assert prompt.text == "<s>user: Hi<|end|>assistant:"
    assert prompt.token_ids == [BOS, *b"user: Hi", END_OF_TURN, *b"assistant:"]


def test_tools_and_keywords_reach_the_template(byte_tokenizer):
    (prompt,) = render_conversations(
        HELLO, byte_tokenizer, tools=[{"name": "add"}], chat_template_kwargs={"greeting": "Yo"}
    )
    assert prompt.text.startswith("<s>Yo[add]user")


def test_text_parts_are_joined(byte_tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    (prompt,) = render_conversations([{"role": "user", "content": parts}], byte_tokenizer)
    assert "user: a\nb<|end|>" in prompt.text


def test_the_last_message_can_be_continued(byte_tokenizer):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    (prompt,) = render_conversations(
        begun, byte_tokenizer, add_generation_prompt=False, continue_final_message=True
    )
    assert prompt.text.endswith("assistant: Well")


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
def test_bad_conversations_are_refused(byte_tokenizer, messages, options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        render_conversations(messages, byte_tokenizer, **options)


def test_a_base_model_needs_to_be_given_a_template(piece_tokenizer):
    with pytest.raises(InvalidArgumentError, match="no chat template"):
        render_conversations(HELLO, piece_tokenizer)
    (prompt,) = render_conversations(
        HELLO, piece_tokenizer, chat_template="{{messages[0].content}}"
    )
    assert prompt.text == "Hi"


def test_one_of_several_templates_can_be_named(byte_tokenizer, monkeypatch):
    monkeypatch.setattr(byte_tokenizer.pretrained, "chat_template", {"terse": "{{ 1 + 1 }}"})
    assert render_conversations(HELLO, byte_tokenizer, chat_template="terse")[0].text == "2"


def test_tools_that_the_template_ignores_get_one_warning(byte_tokenizer, caplog):
    tools = [{"name": "add"}]
    render_conversations(HELLO, byte_tokenizer, tools=tools)
    assert not caplog.messages
    for _ in range(2):
        render_conversations(HELLO, byte_tokenizer, tools=tools, chat_template="{{ 'No use' }}")
    (warning,) = caplog.messages
    assert "doesn't use tools" in warning


def showing(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}]}]


def test_transformers_image_part_takes_a_picture(byte_tokenizer):
    image = picture(3, 2)
    assert render_conversations(showing(image), byte_tokenizer)[0].images == (image,)


@pytest.mark.parametrize("place", ["cat.png", "https://images.invalid/cat.png"])
def test_transformers_image_part_takes_no_path_or_url(byte_tokenizer, place):
    with pytest.raises(InvalidArgumentError, match="not a path or a URL"):
        render_conversations(showing(place), byte_tokenizer)
