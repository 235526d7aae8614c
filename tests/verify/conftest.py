import gc

import pytest

from tests.cli.conftest import stateline  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def _collect_only_new_objects():
    """`verify` collects garbage after each model, and would walk all that tests imported."""
    gc.collect()
    gc.freeze()
