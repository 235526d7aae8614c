import pytest

from tests.rollouts.trainer import perturbed


@pytest.fixture(scope="package")
def new(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="package")
def old(new, tmp_path_factory):
    return perturbed(new, tmp_path_factory.mktemp("old"))
