import pytest

from stateline import LLM
from tests.api.text_model import SMALL, write_text_model


@pytest.fixture(scope="package")
def text_model(checkpoint, tmp_path_factory):
    return write_text_model(checkpoint("bamba"), tmp_path_factory.mktemp("text_model"))


@pytest.fixture(scope="module")
def llm(text_model):
    return LLM(text_model, **SMALL)
