"""OpenAI's messages, as a chat template gets them."""

import pytest
from transformers import AutoTokenizer

from stateline import InvalidArgumentError
from stateline.frontend.tokenizer import Tokenizer
from tests.frontend.tiny_tokenizers import write_byte_tokenizer

ECHO = "{% for m in messages %}{{ m.role }}={{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    from stateline.server import bodies, conversations

    folder = write_byte_tokenizer(tmp_path_factory.mktemp("base"), chat_template=None)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(folder))

    def render(template, **message):
        body = bodies.Conversation(messages=[message])
        return conversations.render(body, tokenizer, template, False).text

    return render


def test_a_developer_is_the_system_unless_the_template_knows_the_role(render):
    assert render(ECHO, role="developer", content="Hi") == "system=Hi"
    knowing = ECHO + "{% if messages[0].role == 'developer' %}!{% endif %}"
    assert render(knowing, role="developer", content="Hi") == "developer=Hi!"


@pytest.mark.parametrize("nothing", [None, []])
def test_a_tool_may_return_nothing(render, nothing):
    assert render(ECHO, role="tool", content=nothing) == "tool="


def test_a_missing_template_names_the_flag(render):
    with pytest.raises(InvalidArgumentError, match="--chat-template"):
        render(None, role="user", content="Hi")
