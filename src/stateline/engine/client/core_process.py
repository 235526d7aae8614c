"""The engine's process. It takes commands between steps, and reports after each."""

import gc
import os
import shutil
import signal
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import zmq
from torch import cuda

from stateline.config import plugins
from stateline.console import logger
from stateline.engine.client import commands as wire
from stateline.engine.client.heartbeat import Heartbeat
from stateline.engine.core import EngineCore
from stateline.errors import InvalidArgumentError, StatelineError
from stateline.executor.multiproc import MultiprocExecutor
from stateline.loading.files import ModelFiles
from stateline.protocol.serialization import pack

# Every stream waits for a whole step, so on a GPU a step is kept shorter than it is offline.
STREAMING_TOKEN_BUDGET = 1536
_LIFE_CHECK_MS = 100


def main(folder: Path) -> None:
    # A service manager signals both processes, and the parent still needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    at_end = ExitStack()
    at_end.callback(shutil.rmtree, folder, ignore_errors=True)
    watcher = threading.Thread(target=_end_with_parent, args=[at_end], daemon=True)
    watcher.start()
    reports, commands = wire.open_sockets(folder, sends="reports", receives="commands")
    try:
        engine = _start(wire.decode_command(commands.recv()))
        if isinstance(engine.worker, MultiprocExecutor):
            at_end.callback(engine.worker.end_processes)
        gc.freeze()  # a full collection would otherwise walk all of torch, in the middle of a step
        reports.send(pack(wire.Started(engine.facts)))
        heartbeat = Heartbeat(folder, on_gpu=engine.facts.device != "cpu")
        while True:
            heartbeat.note_progress()
            if not _has_work(engine, commands):
                continue
            _obey(engine, commands)
            updates = engine.step()
            reports.send(pack(wire.Stepped(updates, engine.stats())))
    except StatelineError as error:
        reports.send(pack(wire.Failed(type(error).__name__, str(error))))
        watcher.join()


def _end_with_parent(at_end: ExitStack) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, or dies
    try:
        at_end.close()
    finally:
        os._exit(0)


def _start(start: wire.Start) -> EngineCore:
    logger.setLevel(start.log_level)
    plugins.registered.update(start.registered_models)
    config = start.config
    if config.max_num_batched_tokens is None and config.device != "cpu" and cuda.is_available():
        config = replace(config, max_num_batched_tokens=STREAMING_TOKEN_BUDGET)
    files = ModelFiles.open(config.model, config.revision, config.download_dir)
    engine = EngineCore(config, files, start.vocabulary)
    if start.vocabulary:
        try:
            engine.prepare_grammars()
        except InvalidArgumentError as error:  # other requests can still be served
            logger.warning("%s", error)
    return engine


def _has_work(engine: EngineCore, commands: zmq.Socket) -> bool:
    """Waits briefly for a command. An idle engine may lose a rank too."""
    if engine.has_work or commands.poll(_LIFE_CHECK_MS):
        return True
    if isinstance(engine.worker, MultiprocExecutor):
        engine.worker.check_alive()
    return False


def _obey(engine: EngineCore, commands: zmq.Socket) -> None:
    """Carry out the commands that have come."""
    while commands.poll(0):
        match wire.decode_command(commands.recv()):
            case wire.Abort(ids):
                for request_id in ids:
                    engine.abort(request_id)
            case wire.ResetCache():
                engine.reset_prefix_cache()
            case adds:
                for add in adds:
                    for choice, id_ in enumerate(add.ids):
                        engine.add(replace(add.first, id=id_, choice=choice, group=adds[0].ids[0]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
