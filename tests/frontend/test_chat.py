import pytest

from stateline import InvalidArgumentError
from stateline.frontend.chat import render_conversations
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
