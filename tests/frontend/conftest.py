import pytest

from stateline.frontend.tokenization.tokenizer import Tokenizer
from tests.frontend.templates import OWN, PUBLISHED, read_template
from tests.frontend.tiny_model import llm_in
from tests.frontend.tiny_tokenizers import (
    train_chat_tokenizer,
    write_byte_tokenizer,
    write_sentencepiece,
)


@pytest.fixture(scope="session")
def byte_llm(tmp_path_factory):
    return llm_in(write_byte_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="session")
def piece_llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    write_sentencepiece(folder / "tokenizer.model.v3")
    return llm_in(folder)


@pytest.fixture(scope="session")
def chat_llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    train_chat_tokenizer().save_pretrained(folder)
    return llm_in(folder)


@pytest.fixture(scope="session")
def byte_tokenizer(byte_llm):
    return Tokenizer(byte_llm.get_tokenizer())


@pytest.fixture(scope="session")
def piece_tokenizer(piece_llm):
    return Tokenizer(piece_llm.get_tokenizer())


@pytest.fixture(scope="session")
def chat_tokenizer(chat_llm):
    return Tokenizer(chat_llm.get_tokenizer())


@pytest.fixture(params=[*OWN, *PUBLISHED])
def template(request):
    return read_template(request.param)
