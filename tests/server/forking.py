"""Starts commands and engines by forking a process that has done the imports, which take seconds.

A server and its engine are still two processes, with their own signals, sockets and exit statuses.
"""

import multiprocessing
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import stateline
from stateline import cli

_ROOTS = Path(stateline.__file__).parents[1], Path(__file__).parents[2]
_SEARCH_PATH = os.pathsep.join(map(str, _ROOTS))


class _Forked(ForkServerProcess):
    """A process with the methods of `Popen` that the tests and the engine's client use."""

    def start(self):
        multiprocessing.set_forkserver_preload(["tests.server.preloaded"])
        with patch.dict(os.environ, PYTHONPATH=_SEARCH_PATH, OMP_NUM_THREADS="1"):
            super().start()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, "it never ended"
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


class ForkedCommand(_Forked):
    """Runs `stateline`, with its stderr in `log`."""

    def __init__(self, arguments, log):
        super().__init__()
        self._arguments, self._log = list(map(str, arguments)), log
        log.touch()
        self.start()

    def run(self):
        os.dup2(os.open(self._log, os.O_WRONLY), 2)
        with engines_from(_fork_here):
            cli.main(self._arguments)


class ForkedEngine(_Forked):
    """Stands for the `Popen` of an engine that a test's own process uses."""

    def __init__(self, command, **_):
        super().__init__()
        self._command = command
        self._input, stdin = multiprocessing.Pipe(duplex=False)
        self.start()
        self._stdin = stdin  # only now, so that the child doesn't hold its own input open

    def run(self):
        os.dup2(self._input.fileno(), 0)
        _run_engine(self._command)

    def communicate(self, timeout):
        self._stdin.close()
        self.wait(timeout)


@contextmanager
def engines_from(popen):
    """Make the engine's client start its process with `popen`."""
    client = import_module("stateline.engine.client.multiprocess")
    module = SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    with patch.object(client, "subprocess", module):
        yield


def _fork_here(command, **options):
    """Let `Popen` make this process's child and its pipe, and run the engine in place of `exec`."""

    def run():
        os.closerange(3, 1024)
        _run_engine(command)

    return subprocess.Popen(command, preexec_fn=run, **options)


def _run_engine(command):
    from stateline.engine.client import core_process

    try:
        with open(0) as sys.stdin:
            core_process.main(Path(command[-1]))
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
