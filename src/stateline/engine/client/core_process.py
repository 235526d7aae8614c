"""The engine's process. It takes commands between steps, and reports after each."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch
import zmq

from stateline.config import plugins
from stateline.config.engine import EngineConfig
from stateline.config.rollouts import CALL_SECONDS
from stateline.console import console, log_with_times, logger
from stateline.engine.client.sent_adapters import ReceivedAdapters
from stateline.engine.client.sockets import open_receiver, open_sender
from stateline.engine.core import EngineCore
from stateline.errors import EngineDeadError, InvalidArgumentError, StatelineError
from stateline.executor.replica_share import take_share
from stateline.loading.files import ModelFiles
from stateline.protocol import client_messages as messages
from stateline.protocol.remote_errors import RemoteError
from stateline.protocol.serialization import pack

# Every stream, and every new request, waits for whole steps. So they are shorter than offline.
GPU_TOKEN_BUDGET = 1536
CPU_TOKENS_PER_THREAD, MIN_CPU_TOKEN_BUDGET, MAX_CPU_TOKEN_BUDGET = 64, 128, 1024
# A step that takes longer has hung, in a kernel or in waiting for another rank.
GPU_STEP_SECONDS, CPU_STEP_SECONDS = 120, 1800
_BEAT_SECONDS = 0.5
_IDLE_POLL_MS = 100


class Heartbeat:
    """Tells the frontend that this process is running, and that its steps come to an end.

    It beats from a thread, so that a slow step isn't taken for a stopped process.
    """

    def __init__(self, folder: Path, *, on_gpu: bool) -> None:
        self._most_beats = (GPU_STEP_SECONDS if on_gpu else CPU_STEP_SECONDS) / _BEAT_SECONDS
        self._beats = 0  # since the step loop last came round
        threading.Thread(target=self._beat, args=[folder], daemon=True).start()

    def note_progress(self) -> None:
        self._beats = 0

    def allow(self, seconds: float) -> None:
        """Let the step loop take so much longer to come round."""
        self._beats = -round(seconds / _BEAT_SECONDS)

    def _beat(self, folder: Path) -> None:
        reports = open_sender(folder, "reports")
        while True:
            time.sleep(_BEAT_SECONDS)
            self._beats += 1
            if self._beats <= self._most_beats:
                reports.send(pack(messages.Alive()))


def main(folder: Path) -> None:
    # A service manager signals both processes, and the frontend still needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    at_end = ExitStack()
    at_end.callback(shutil.rmtree, folder, ignore_errors=True)
    watcher = threading.Thread(target=_end_with_parent, args=[at_end], daemon=True)
    watcher.start()
    commands, reports = open_receiver(folder, "commands"), open_sender(folder, "reports")
    try:
        core = _start(messages.unpack_command(commands.recv()))
        at_end.callback(core.executor.shutdown)
        gc.freeze()  # a full collection would otherwise walk all of torch, in the middle of a step
        reports.send(pack(messages.EngineReady(core.facts)))
        _serve(core, commands, reports, Heartbeat(folder, on_gpu=core.facts.device != "cpu"))
    except StatelineError as error:
        reports.send(pack(messages.EngineFailed(type(error).__name__, str(error))))
        watcher.join()


def _end_with_parent(at_end: ExitStack) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, or dies
    try:
        at_end.close()
    finally:
        os._exit(0)


def _start(start: messages.StartEngine) -> EngineCore:
    logger.setLevel(start.log_level)
    if start.logs_times:
        log_with_times()
    plugins.registered.update(start.registered_models)
    config = start.config
    if config.data_parallel_rank:  # the first replica's start-up lines and bar stand for all
        logger.setLevel(max(start.log_level, logging.WARNING))
        console.is_interactive = False
    if config.data_parallel_size > 1:
        config = take_share(config)
    if config.max_num_batched_tokens is None:
        config = replace(config, max_num_batched_tokens=_streaming_token_budget(config))
    files = ModelFiles.open(config.model, config.revision, config.download_dir)
    core = EngineCore(config, files, start.vocabulary)
    if start.vocabulary:
        try:
            _ = core.grammars.backend  # now, or the first grammar would hold up every request
        except InvalidArgumentError as error:  # other requests can still be served
            logger.warning("%s", error)
    return core


def _streaming_token_budget(config: EngineConfig) -> int:
    on_ray = config.distributed_executor_backend == "ray"  # its GPUs may all be on other nodes
    if config.device != "cpu" and (on_ray or torch.cuda.is_available()):
        return GPU_TOKEN_BUDGET
    tokens = CPU_TOKENS_PER_THREAD * torch.get_num_threads()
    return min(max(tokens, MIN_CPU_TOKEN_BUDGET), MAX_CPU_TOKEN_BUDGET)


def _serve(
    core: EngineCore, commands: zmq.Socket, reports: zmq.Socket, heartbeat: Heartbeat
) -> NoReturn:
    adapters = ReceivedAdapters()
    while True:
        heartbeat.note_progress()
        if not (core.has_work or commands.poll(_IDLE_POLL_MS)):
            core.executor.check_health()  # an idle engine may lose a rank too
            continue
        while commands.poll(0):
            match messages.unpack_command(commands.recv()):
                case messages.UpdateAdapters() as update:
                    adapters.update(update)
                case messages.AddRequests(requests):
                    core.add_requests(map(adapters.with_factors, requests))
                case messages.Abort(sequence_ids):
                    core.abort(sequence_ids)
                case messages.ResetPrefixCache():
                    core.reset_prefix_cache()
                case messages.CallEngine() as call:
                    heartbeat.allow(CALL_SECONDS)
                    reports.send(_answer(core, call))
                    heartbeat.note_progress()
        reports.send(pack(messages.StepOutputs(core.step(), core.stats())))


def _answer(core: EngineCore, call: messages.CallEngine) -> bytes:
    try:
        return pack(messages.CallReturned(call.id, pack(getattr(core, call.method)(*call.args))))
    except EngineDeadError:
        raise
    except Exception as error:
        return pack(messages.CallReturned(call.id, error=RemoteError.of(error)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
