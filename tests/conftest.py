import atexit
import gc
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

LONGEST_FIRST = [
    "server",
    "kernels",
    "engine",
    "executor",
    "parallel",
    "verify",
    "together",
    "models",
    "formats",
    "quantization",
]

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@cache
def prepare_to_run_tests() -> None:
    gc.disable()  # until the tests have been collected
    # Parallel workers, and the processes that they start, would each have a thread for every core.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        if find_spec("triton"):
            from tests import interpreter

            interpreter.speed_up()

    # If their GPU kernels could be imported, transformers would call them for the CPU's oracle.
    from stateline.tools.verify.transformers_reference import KERNEL_PACKAGES

    sys.modules.update(dict.fromkeys(KERNEL_PACKAGES))


# This comes before a folder's conftest.py. xdist's controller runs no test, and is spared it.
if "PYTEST_XDIST_WORKER" in os.environ or "--numprocesses" not in sys.argv:
    prepare_to_run_tests()


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("numprocesses", None):
        prepare_to_run_tests()


def pytest_collection_finish() -> None:
    """Keep the garbage collector off all that is imported. A pass over that takes 0.3 seconds."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report leaks
    gc.set_threshold(20_000)  # building a model makes thousands of objects, and no garbage
    gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Start with the longest folders, so that parallel workers end together.

    One worker runs all of a file's tests, since they share engines, and all of the server's.
    """
    places = {folder: place for place, folder in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))
    for item in items if "PYTEST_XDIST_WORKER" in os.environ else ():
        folder = item.path.parent.name
        group = folder if folder == "server" else f"{folder}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item: pytest.Item) -> None:
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def dots_in_order(monkeypatch: pytest.MonkeyPatch) -> None:
    """For a test that compares bits in Triton's interpreter."""
    from tests.interpreter import dot_in_order, interpreter_builder

    monkeypatch.setattr(interpreter_builder, "create_dot", dot_in_order)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    """The folder of a tiny random model of each kind. Tests share it, and must not change it."""
    # transformers is slow to import.
    from tests.checkpoints import NATIVE, write_checkpoint
    from tests.families import families

    @cache
    def folder_of(kind: str) -> Path:
        folder = tmp_path_factory.mktemp(kind)
        return write_checkpoint(kind, folder) if kind == NATIVE else families()[kind].write(folder)

    return folder_of
