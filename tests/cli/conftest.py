from typing import NamedTuple

import pytest

from stateline.cli import main


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def stateline(capsys):
    """Runs a command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Run(stopped.value.code, *capsys.readouterr())

    return run
