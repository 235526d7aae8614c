"""The engine's process. It takes commands between steps, and reports after each."""

import gc
import os
import shutil
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

import zmq

from stateline import plugins
from stateline.console import logger
from stateline.engine.core import Engine
from stateline.errors import InvalidArgumentError, StatelineError
from stateline.loading.files import ModelFiles
from stateline.process import wire
from stateline.worker.device import choose_device

# Every stream waits for a whole step, so on a GPU a step is kept shorter than it is offline.
STREAMING_TOKEN_BUDGET = 2048


def main(folder: Path) -> None:
    # A service manager signals both processes, and the parent still needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    watcher = threading.Thread(target=_end_with_parent, args=[folder], daemon=True)
    watcher.start()
    reports, commands = wire.open_sockets(folder, sends="reports", receives="commands")
    try:
        engine = _start(wire.decode_command(commands.recv()))
    except StatelineError as error:
        reports.send(wire.encode(wire.Refused(type(error).__name__, str(error))))
        watcher.join()
        return
    gc.freeze()  # a full collection would otherwise walk all of torch, in the middle of a step
    reports.send(wire.encode(wire.Started(engine.facts)))
    while True:
        _obey(engine, commands)
        updates = engine.step()
        reports.send(wire.encode(wire.Stepped(updates, engine.stats())))


def _end_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, or dies
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _start(start: wire.Start) -> Engine:
    logger.setLevel(start.log_level)
    plugins.registered.update(start.registered_models)
    config = start.config
    if config.max_num_batched_tokens is None and choose_device(config).type == "cuda":
        config = replace(config, max_num_batched_tokens=STREAMING_TOKEN_BUDGET)
    files = ModelFiles.open(config.model, config.revision, config.download_dir)
    engine = Engine(config, files, start.vocabulary)
    if start.vocabulary:
        try:
            engine.prepare_grammars()
        except InvalidArgumentError as error:  # other requests can still be served
            logger.warning("%s", error)
    return engine


def _obey(engine: Engine, commands: zmq.Socket) -> None:
    """Carry out the commands that have come. An idle engine waits for one."""
    if not engine.has_work:
        commands.poll()
    while commands.poll(0):
        command = wire.decode_command(commands.recv())
        if isinstance(command, wire.Abort):
            for request_id in command.ids:
                engine.abort(request_id)
            continue
        for add in command:
            for choice, request_id in enumerate(add.ids):
                engine.add(replace(add.first, id=request_id, choice=choice))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
