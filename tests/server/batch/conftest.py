"""Most runs share one engine, and go through `main` in this process."""

import errno
import os
import shutil
from contextlib import closing
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.main

from stateline.config.arguments import check_arguments
from tests.server.batch.running import Batch
from tests.server.forking import ForkedEngine, engines_from

build_commands_once = cache(typer.main.get_command)  # it takes longer than a small run


@pytest.fixture(scope="package")
def engine(folder):
    from stateline.entrypoints.async_engine import AsyncEngine

    small = {"device": "cpu", "dtype": "float32", "max_num_seqs": 2, "max_model_len": 64}
    with engines_from(ForkedEngine):
        engine = AsyncEngine(check_arguments(folder, small))
    with closing(engine):
        yield engine


@pytest.fixture
def batch(engine, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "stateline.entrypoints.server.batch.batch_runner.AsyncEngine", lambda _: engine
    )
    monkeypatch.setattr(typer.main, "get_command", build_commands_once)
    monkeypatch.setattr(engine, "close", lambda: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return Batch(shutil.copytree(folder, tmp_path / "model"), tmp_path, capsys, monkeypatch)


@pytest.fixture(params=["roomy", "full", "over quota"])
def disk(request, monkeypatch):
    """Whether there is room for a second copy of the results."""
    if request.param == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    elif request.param == "over quota":
        sync = os.fsync

        def refusing(descriptor):
            if Path(f"/proc/self/fd/{descriptor}").resolve().name != "out.jsonl":
                raise OSError(errno.EDQUOT, "Disk quota exceeded")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", refusing)
    return request.param
