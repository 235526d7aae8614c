import pytest

from tests.engine.parity import make_llm
from tests.parallel.threads import ThreadExecutor


@pytest.fixture
def split_llm(monkeypatch):
    """Makes an engine whose ranks are threads."""

    def make(folder, tensor=2, **arguments):
        with monkeypatch.context() as patch:
            patch.setattr("stateline.engine.core.start_executor", ThreadExecutor)
            return make_llm(folder, tensor_parallel_size=tensor, **arguments)

    return make
