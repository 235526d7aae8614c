"""Text from scripted engine outputs, so that each case gets exactly the tokens that it needs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateline import SamplingParams
from stateline.frontend.detokenizer import Detokenizer
from stateline.frontend.prompts import Prompt
from stateline.frontend.request_state import RequestState
from stateline.protocol.engine_messages import EngineOutput
from stateline.protocol.worker_messages import TokenLogprobs
from tests.frontend.tiny_tokenizers import END_OF_TURN, EOS


def play(tokenizer, token_ids, *, ending="length", step=1, prompt=None, **params):
    """Return the completion, and what a stream would have shown after each output."""
    prompt = prompt or Prompt(None, [1])
    request = RequestState("0", prompt, SamplingParams(max_tokens=None, **params), tokenizer)
    shown = []
    for start in range(0, len(token_ids), step):
        tokens = list(token_ids[start : start + step])
        logprobs = [TokenLogprobs(token, -1.0, 1, [], []) for token in tokens]
        reason = ending if start + step >= len(token_ids) else None
        stopped = request.add_output(0, EngineOutput(0, tokens, logprobs, [], 0.0, reason), 0.0)
        shown.append(request.settled_text())
        if stopped:
            break
    assert request.output.finished
    return request.output.outputs[0], shown


def test_a_split_emoji_appears_whole(byte_tokenizer):
    assert play(byte_tokenizer, "a🦊b".encode())[1] == ["a", "a", "a", "a", "a🦊", "a🦊b"]


@given(st.lists(st.integers(0, 255), min_size=1, max_size=20), st.booleans())
def test_any_bytes_come_out_as_decode_gives_them(byte_tokenizer, token_ids, skip):
    completion, _ = play(byte_tokenizer, token_ids, skip_special_tokens=skip)
    assert completion.text == byte_tokenizer.backend.decode(token_ids, skip)


@given(st.text("the quick fox🦊é\n", min_size=1, max_size=30))
def test_sentencepiece_keeps_every_space(piece_tokenizer, text):
    prompt = piece_tokenizer.encode("dog", add_special_tokens=True)
    whole = piece_tokenizer.encode("dog " + text, add_special_tokens=True)
    assert play(piece_tokenizer, whole[len(prompt) :])[0].text == " " + text


@given(st.data(), st.booleans(), st.integers(2, 40))
def test_text_is_the_same_however_many_tokens_come_at_once(
    byte_tokenizer, piece_tokenizer, data, skip, most
):
    for tokenizer in (byte_tokenizer, piece_tokenizer):
        ids = st.integers(0, tokenizer.backend.get_vocab_size() - 1)
        token_ids = data.draw(st.lists(ids, min_size=1, max_size=40))
        streamed, in_runs = (
            play(tokenizer, token_ids, step=step, skip_special_tokens=skip)[0] for step in (1, most)
        )
        assert streamed.text == in_runs.text


def test_a_stray_byte_spoils_only_itself(piece_tokenizer):
    pieces = ["<0x0A>", "<0xF0>", "▁the", "▁the"]
    token_ids = [piece_tokenizer.backend.token_to_id(piece) for piece in pieces]
    assert play(piece_tokenizer, token_ids)[0].text == "\n\ufffd the the"


def test_ids_that_only_pad_the_vocabulary_add_no_text(byte_tokenizer):
    assert play(byte_tokenizer, [*b"a", 300, *b"b"])[0].text == "ab"


def test_the_start_of_a_stop_string_is_held_back(byte_tokenizer):
    completion, shown = play(byte_tokenizer, b"aENbENDc", stop="END")
    assert shown == ["a", "a", "a", "aENb", "aENb", "aENb", "aENb"]
    assert (completion.finish_reason, completion.stop_reason) == ("stop", "END")
    assert completion.token_ids == list(b"aENbEND")


def test_held_text_is_released_at_the_end(byte_tokenizer):
    completion, shown = play(byte_tokenizer, b"aEN", stop="END")
    assert (shown[-1], completion.finish_reason) == ("aEN", "length")


@given(
    st.text("abé", min_size=1, max_size=12),
    st.lists(st.text("abé", min_size=1, max_size=3), min_size=1, max_size=3),
    st.booleans(),
    st.integers(1, 4),
)
def test_text_ends_at_the_first_stop_string(byte_tokenizer, text, stops, include, step):
    expected = text
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(lengths)]
    completion, shown = play(
        byte_tokenizer,
        text.encode(),
        step=step,
        stop=stops,
        include_stop_str_in_output=include,
        logprobs=0,
    )
    assert completion.text == expected
    assert all(expected.startswith(part) for part in shown)
    assert len(completion.logprobs) == len(completion.token_ids) == -completion.cumulative_logprob


def test_stop_strings_wait_for_min_tokens(byte_tokenizer):
    assert play(byte_tokenizer, b"a.b.c.d", stop=".", min_tokens=3)[0].text == "a.b"


def test_a_stop_token_is_kept_in_the_ids_and_left_out_of_the_text(byte_tokenizer):
    completion, _ = play(byte_tokenizer, b"ab", ending="stop")
    assert (completion.text, completion.token_ids) == ("a", list(b"ab"))
    assert (
        play(byte_tokenizer, b"ab", ending="stop", include_stop_str_in_output=True)[0].text == "ab"
    )


def test_special_tokens_are_shown_on_request(byte_tokenizer):
    token_ids = [*b"a", END_OF_TURN, *b"b", EOS]
    assert play(byte_tokenizer, token_ids, ending="stop")[0].text == "ab"
    shown, _ = play(byte_tokenizer, token_ids, ending="stop", skip_special_tokens=False)
    assert shown.text == "a<|end|>b"


def test_runs_that_all_end_inside_a_character_leave_no_backlog(byte_tokenizer):
    detokenizer, tokens = (
        Detokenizer(byte_tokenizer, SamplingParams(), Prompt(None, [1]), {}),
        list(("a" + "é" * 80).encode()),
    )
    for end in range(16, len(tokens), 16):
        detokenizer.add(tokens[end - 16 : end])
        assert len(detokenizer.text.encode()) >= end - 16
    detokenizer.add(tokens[end:])
    assert detokenizer.text == "a" + "é" * 80


@pytest.mark.parametrize(
    ("stop", "keeps", "text"),
    [
        ("<|end|>", False, "a"),
        ("<|end|>", True, "a<|end|>"),
        ("\n<|end|>c", False, "ab"),
        ("\n<|end|>c", True, "ab\n<|end|>c"),
        ("<|end|>x", False, "ab\ncd"),
        ("|", False, "ab\ncd"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(byte_tokenizer, stop, keeps, text):
    token_ids = [*b"a", END_OF_TURN, *b"b\n", END_OF_TURN, *b"cd"]
    completion, shown = play(byte_tokenizer, token_ids, stop=stop, include_stop_str_in_output=keeps)
    assert completion.text == text and all(text.startswith(part) for part in shown)
    assert completion.stop_reason == (None if text.endswith("d") else stop)


@pytest.mark.parametrize("step", [1, 5])
@pytest.mark.parametrize(
    ("block", "said", "text"),
    [
        ("open", "a.\nb</think>\n\nc.d", "a.\nb</think>\n\nc"),
        ("optional", "\n<think>a.</think>\nc\nd", "\n<think>a.</think>\nc"),
        ("optional", "<thin. <think>", "<thin"),
        ("optional", "\n\nno thought", ""),
        ("open", "a. b.", "a. b."),
        (None, "<think>a.</think>", "<think>a"),
    ],
)
def test_stop_strings_skip_a_think_block(byte_tokenizer, block, said, text, step):
    prompt = Prompt(None, [1], think_block=block)
    completion, shown = play(
        byte_tokenizer, said.encode(), step=step, prompt=prompt, stop=[".", "\n"]
    )
    assert completion.text == text and all(text.startswith(part) for part in shown)


def test_only_a_chats_answer_loses_sentencepieces_leading_space(piece_tokenizer):
    token_ids = piece_tokenizer.encode("the dog", add_special_tokens=False)
    answer, _ = play(piece_tokenizer, token_ids, prompt=Prompt(None, [1], opens_message=True))
    assert (answer.text, play(piece_tokenizer, token_ids)[0].text) == ("the dog", " the dog")


def test_a_part_of_a_character_is_reported_as_its_bytes(byte_tokenizer, piece_tokenizer):
    for tokenizer in (byte_tokenizer, piece_tokenizer):
        token_ids = tokenizer.encode("€", add_special_tokens=False)[-3:]
        positions = play(tokenizer, token_ids, logprobs=0)[0].logprobs
        texts = [entry.decoded_token for each in positions for entry in each.values()]
        assert texts == [r"\xe2", r"\x82", r"\xac"]
