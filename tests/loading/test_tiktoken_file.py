"""Kimi's tokenizer, as it is published: tiktoken's ranks, and code that is never run."""

import json
from base64 import b64encode

import pytest

from stateline import ModelLoadError
from tests.frontend.tiny_model import encode, forcing, llm_in, render

# The last three would span words.
MERGED = ["bc", "ab", "aa", "中", "中文", "'s", "a's", "12", "123", "aB", "a中", "1234"]
TOKENS = [bytes([byte]) for byte in range(256)]
TOKENS += ["中".encode()[:2], "文".encode()[:2], "文".encode(), *map(str.encode, MERGED)]
BOS, END, CALL = len(TOKENS), len(TOKENS) + 2, len(TOKENS) + 5
CONFIG = {
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "tokenizer_class": "TikTokenTokenizer",
    "added_tokens_decoder": {
        BOS: {"content": "[BOS]", "special": True},
        END: {"content": "<|im_end|>", "special": True},
        CALL: {"content": "<|tool_call_begin|>", "special": False},
    },
    "bos_token": "[BOS]",
    "eos_token": "<|im_end|>",
}
RANKS = "".join(f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(TOKENS))


def write_tokenizer(folder, ranks=RANKS, **changes):
    (folder / "tiktoken.model").write_text(ranks, "utf-8-sig", newline="\r\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    return folder


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return llm_in(write_tokenizer(tmp_path_factory.mktemp("kimi")))


@pytest.mark.parametrize("pieces", ["a|bc", "aa|a", "a|B", "a|中文", "a's", "123|4", "ab| |ab"])
def test_words_are_split_as_kimi_splits_them_and_merged_by_rank(llm, pieces):
    expected = [TOKENS.index(piece.encode()) for piece in pieces.split("|")]
    assert encode(llm, pieces.replace("|", "")) == expected


def test_added_tokens_keep_their_ids_and_kinds(llm):
    assert encode(llm, "[BOS]<|tool_call_begin|><|im_end|>") == [BOS, CALL, END]
    assert render(llm, [{"role": "user", "content": "[BOS]"}]).prompt_token_ids == [*b"[BOS]", END]
    params = [forcing(token_id, max_tokens=1) for token_id in (CALL, BOS, END)]
    call, bos, end = (result.outputs[0] for result in llm.generate(["a"] * 3, params))
    assert (call.text, bos.text, end.finish_reason) == ("<|tool_call_begin|>", "", "stop")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ranks": RANKS[:-4]}, r"tiktoken\.model is not a list of tokens"),
        ({"ranks": RANKS.removesuffix(RANKS.splitlines(True)[-1])}, "is cut short"),
        ({"auto_map": None}, "doesn't say how to split words"),
    ],
    ids=["damaged", "cut", "another-model"],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(tmp_path, changes, message):
    with pytest.raises(ModelLoadError, match=message):
        llm_in(write_tokenizer(tmp_path, **changes))
