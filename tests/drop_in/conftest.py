import pytest

from tests.api.text_model import write_text_model


@pytest.fixture(scope="package")
def folder(checkpoint, tmp_path_factory):
    return write_text_model(checkpoint("bamba"), tmp_path_factory.mktemp("drop_in"))
