import pytest

from tests.parallel import threads


@pytest.fixture
def split_llm():
    return threads.split_llm
