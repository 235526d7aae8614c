"""A prompt is bounded before it is tokenised, and its tokens don't depend on how that is done."""

import copy
import random

import pytest

from stateline.errors import ContextLengthError, InvalidArgumentError
from stateline.frontend.chat.renderer import render_conversations
from stateline.frontend.lengths import SERVER_LIMITS, InputLimits, Truncation
from stateline.frontend.prompts import tokenize_prompts
from stateline.frontend.tokenization import token_cache, windows
from stateline.frontend.tokenization.tokenizer import EncodeOptions
from tests.frontend.templates import STRICT, calling, say
from tests.frontend.tiny_tokenizers import BOS

FLOOD = "🦊" * 8_000_000
OVERFLOW = "This model's maximum context length is 32768 tokens, and the prompt is too long"


def limited(tokenizer, limits=SERVER_LIMITS):
    tokenizer = copy.copy(tokenizer)
    tokenizer.limits, tokenizer.context_length = limits, 32768
    return tokenizer


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that the tokenizers library is given."""
    lengths, encode = [], windows.encode_whole

    def counted(backend, text):
        lengths.append(len(text))
        return encode(backend, text)

    monkeypatch.setattr(windows, "encode_whole", counted)
    return lengths


@pytest.mark.parametrize("limits", [InputLimits(), SERVER_LIMITS], ids=["offline", "served"])
@pytest.mark.parametrize("form", ["text", "encoder", "chat", "forged chat"])
def test_a_flood_is_refused_after_one_window(byte_tokenizer, encoded, limits, form):
    tokenizer = limited(byte_tokenizer, limits)
    with pytest.raises(ContextLengthError, match=OVERFLOW):
        if "chat" in form:
            render_conversations([say("user", "</s>" * ("forged" in form) + FLOOD)], tokenizer)
        else:
            tokenize_prompts(FLOOD if form == "text" else {"encoder_prompt": FLOOD}, tokenizer)
    assert 0 < sum(encoded) < 2 * windows.WINDOW


@pytest.mark.parametrize(("side", "text"), [("left", "🦊end"), ("right", "<s>🦊ab")])
def test_a_flood_is_truncated_without_being_encoded(byte_tokenizer, encoded, side, text):
    given, truncation = f"🦊ab{FLOOD}end", Truncation(7, side)
    (prompt,) = tokenize_prompts(given, limited(byte_tokenizer), truncation=truncation)
    assert byte_tokenizer.decode(prompt.token_ids, skip_special_tokens=False) == text
    assert sum(encoded) < 3 * windows.WINDOW


@pytest.mark.parametrize("forged", ["", "</s>"])
def test_a_long_chats_next_turn_encodes_little_of_it_again(byte_tokenizer, encoded, forged):
    def tokens(results, salt):
        encoded.clear()
        messages = [say("user", f"Go{forged}"), *(say("tool", it) for it in results)]
        encoding = EncodeOptions(add_special_tokens=False, cache_salt=salt)
        (prompt,) = render_conversations(messages, byte_tokenizer, encoding=encoding)
        return prompt, sum(encoded)

    history = ["".join(random.Random(0).choices("ab <", k=3 * windows.WINDOW))]
    tokens(history, "mine")
    (cached, little), (fresh, whole) = (tokens([*history, "More"], it) for it in ("mine", None))
    assert cached == fresh and little < windows.WINDOW
    assert tokens([*history, "More"], "yours")[1] > 0.9 * whole


def test_the_tokens_that_are_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_TOKENS", 6000)
    cache, misses = token_cache.TokenCache(), []

    def encode(text):
        misses.append(text[0])
        return list(text.encode())

    for letter in "abacab":  # two fit
        assert cache.encode(encode, "", letter * 2000) == [ord(letter)] * 2000
    assert misses == list("abcb")


def test_counting_tokens_passes_the_context_but_not_the_servers_limit(byte_tokenizer, encoded):
    tokenizer = limited(byte_tokenizer, InputLimits(tokens=40_000))
    assert len(tokenizer.encode("a" * 40_000, add_special_tokens=False)) == 40_000
    with pytest.raises(ContextLengthError, match=f"{OVERFLOW}.*at most 40000"):
        tokenizer.encode(FLOOD, add_special_tokens=False)
    assert sum(encoded) < 2 * windows.WINDOW


def test_a_requests_prompts_share_a_limit(byte_tokenizer):
    with pytest.raises(InvalidArgumentError, match="over 100 tokens in all"):
        tokenize_prompts(["a" * 60] * 2, limited(byte_tokenizer, InputLimits(batch_tokens=100)))


@pytest.mark.parametrize(
    ("messages", "tools", "finding"),
    [
        ([say("user", "")] * 100, None, "JSON values"),
        ([say("user", "Hi")], [{"enum": [0] * 200}], "JSON values"),
        ([calling('{"a": [' + "[]," * 200 + "0]}")], None, "JSON values"),
        ([say("user", "a" * 5000)], None, "characters"),
    ],
)
def test_a_large_chat_never_reaches_the_template(
    chat_tokenizer, monkeypatch, messages, tools, finding
):
    tokenizer = limited(chat_tokenizer, InputLimits(characters=4000, chat_values=200))
    monkeypatch.setattr(tokenizer, "render_chat", lambda *_: pytest.fail("it was rendered"))
    with pytest.raises(ContextLengthError, match=f"{OVERFLOW}.*{finding}"):
        render_conversations(messages, tokenizer, tools=tools, chat_template=STRICT)


def test_markers_count_towards_the_limit_of_characters(chat_tokenizer):
    tokenizer = limited(chat_tokenizer, InputLimits(characters=4000))
    with pytest.raises(ContextLengthError, match="once escaped"):
        render_conversations([say("user", "<" * 3000)], tokenizer, chat_template=STRICT)


@pytest.mark.parametrize("name", ["chat_tokenizer", "piece_tokenizer"])
def test_windows_give_the_tokens_of_the_whole_text(request, monkeypatch, name):
    tokenizer, rng = request.getfixturevalue(name), random.Random(0)
    monkeypatch.setattr(windows, "WINDOW", 768)
    monkeypatch.setattr(windows, "OVERLAP", 128)
    pieces = ["the ", "quick", " ", "\n", "=", "a", "1", "🦊", "<|im_end|>", "</s>", "<think>"]
    for _ in range(20):
        text = "".join(rng.choice(pieces) * rng.choice([1, 1, 1, 3, 70, 401]) for _ in range(30))
        expected = tokenizer.pretrained.encode(text, add_special_tokens=False, verbose=False)
        assert tokenizer.encode(text, add_special_tokens=False) == expected
        (cut,) = tokenize_prompts(
            text, tokenizer, add_special_tokens=False, truncation=Truncation(50)
        )
        assert cut.token_ids == expected[-50:]


@pytest.mark.parametrize("text", ["Hi", "<s>Hi"])
def test_a_prompt_has_one_bos(byte_tokenizer, text):
    assert tokenize_prompts(text, byte_tokenizer)[0].token_ids == [BOS, *b"Hi"]


def test_a_chat_that_asks_for_special_tokens_has_one_bos(byte_tokenizer):
    encoding = EncodeOptions(add_special_tokens=True)
    (prompt,) = render_conversations([say("user", "<s>")], byte_tokenizer, encoding=encoding)
    assert prompt.token_ids.count(BOS) == 1


@pytest.mark.parametrize(("side", "opens"), [("left", True), ("right", False)])
def test_a_chat_cut_on_the_right_opens_no_message(byte_tokenizer, side, opens):
    encoding = EncodeOptions(add_special_tokens=False, truncation=Truncation(5, side))
    (prompt,) = render_conversations([say("user", "Hi")], byte_tokenizer, encoding=encoding)
    assert (len(prompt.token_ids), prompt.opens_message) == (5, opens)
