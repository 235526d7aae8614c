import pytest
from transformers import AutoTokenizer

from stateline.frontend.tokenization.tokenizer import Tokenizer
from tests.frontend.templates import OWN, PUBLISHED, read_template
from tests.frontend.tiny_tokenizers import (
    load_from,
    train_chat_tokenizer,
    write_byte_tokenizer,
    write_sentencepiece,
)


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("bytes"))
    return Tokenizer(AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="session")
def piece_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    write_sentencepiece(folder / "tokenizer.model.v3")
    return load_from(folder)


@pytest.fixture(scope="session")
def chat_tokenizer():
    return Tokenizer(train_chat_tokenizer())


@pytest.fixture(params=[*OWN, *PUBLISHED])
def template(request):
    return read_template(request.param)
