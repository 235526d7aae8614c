import pytest
from transformers import AutoTokenizer

from stateline.frontend.tokenizer import Tokenizer
from tests.frontend.tiny_tokenizers import load_from, write_byte_tokenizer, write_sentencepiece


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("bytes"))
    return Tokenizer(AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="session")
def piece_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    write_sentencepiece(folder / "tokenizer.model.v3")
    return load_from(folder)
