"""The main program of a rank's process: it starts one `Worker`, and serves the executor's calls."""

import gc
import logging
import os
import shutil
import sys
import traceback
from contextlib import suppress
from queue import SimpleQueue
from select import select
from threading import Thread

import torch
import zmq
from msgspec import Raw

from stateline import errors
from stateline.config import plugins
from stateline.console import console, logger
from stateline.distributed import Ranks
from stateline.distributed.join import join, warm_up_collectives
from stateline.executor import rank_messages as messages
from stateline.executor.base import OutputFuture
from stateline.executor.secret import SECRET_VARIABLE, present_secret
from stateline.executor.store import RemoteStore
from stateline.loading.files import ModelFiles
from stateline.protocol.remote_errors import RemoteError
from stateline.protocol.serialization import pack
from stateline.worker.worker import Worker

_PARENT_CHECK_SECONDS = 1


class ReportSender(logging.Handler):
    """Sends a rank's reports and log records to the executor, in order.

    Its own thread waits for each step's output, so that the next steps can be launched meanwhile.
    """

    def __init__(self, rank: int, socket: zmq.Socket, gpu: int | None) -> None:
        super().__init__()
        self._rank = rank
        self._queue = SimpleQueue[messages.Report | tuple[int, OutputFuture]]()
        self.put = self._queue.put
        Thread(target=self._deliver, args=[socket, gpu], daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._rank == 0 or record.levelno >= logging.WARNING:
            self.put(messages.Logged(record.levelno, self.format(record)))

    def _deliver(self, socket: zmq.Socket, gpu: int | None) -> None:
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)  # each thread has its own
            while True:
                report = self._queue.get()
                if isinstance(report, tuple):
                    call_id, future = report
                    report = messages.Sampled(call_id, self._rank, future.result())
                socket.send(pack(report))
        except Exception as error:
            socket.send(pack(_failure(self._rank, error)))


def main(rank: int, calls_address: str, reports_address: str, folder: str | None = None) -> None:
    watcher = Thread(target=_end_with_parent, args=[folder], daemon=True)
    watcher.start()
    secret = os.environ.pop(SECRET_VARIABLE, None)  # so that no compiler or plug-in inherits it
    calls = _connect(zmq.SUB, calls_address, secret)
    calls.subscribe(b"")
    start = messages.unpack_call(calls.recv())
    own = start.resources[rank]
    sender = ReportSender(rank, _connect(zmq.PUSH, reports_address, secret), own.gpu)
    logger.handlers, logger.propagate = [sender], False
    logger.setLevel(start.log_level)
    console.quiet = rank > 0  # one progress bar is enough
    try:
        _take_resources(own, start)
        store = RemoteStore(_connect(zmq.REQ, start.store, secret)) if secret else start.store
        ranks = _join(rank, start, store, sender)
        worker = Worker(start.config, _on_this_machine(start.files), ranks)
        gc.freeze()  # a full collection would otherwise walk all of torch, in the middle of a step
        sender.put(messages.Started(rank, worker.facts, worker.layout, worker.pages))
        _serve_calls(rank, worker, calls, sender)
    except Exception as error:
        # Not through the sender, which may be waiting for a step that will never finish.
        reports = _connect(zmq.PUSH, reports_address, secret)
        reports.send(pack(_failure(rank, error)))
        watcher.join()  # leaving would make the other ranks fail too, and hide the cause


def _end_with_parent(folder: str | None) -> None:
    """Exit as soon as the parent process has gone, and remove the sockets' folder."""
    parent = os.getppid()
    # The pipe closes when the parent dies, unless something that it forked lives on.
    while os.getppid() == parent and not select([sys.stdin], [], [], _PARENT_CHECK_SECONDS)[0]:
        pass
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _connect(kind: int, address: str, secret: str | None) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.hwm = 0
    socket.reconnect_ivl = -1  # a rank that has missed a call must not go on
    if secret:
        present_secret(socket, secret)
    socket.connect(address)
    return socket


def _take_resources(own: messages.RankResources, start: messages.Start) -> None:
    with suppress(OSError):  # another machine may lack it
        os.chdir(start.working_folder)
    plugins.registered.update(start.registered_models)
    torch.set_num_threads(own.threads)
    if own.gpu is not None:
        torch.cuda.set_device(own.gpu)


def _join(
    rank: int, start: messages.Start, store: RemoteStore | str, sender: ReportSender
) -> Ranks:
    """Connect to the other ranks. The executor times this, since NCCL may hang for ever."""
    sizes = start.config.tensor_parallel_size, start.config.pipeline_parallel_size
    ranks = join(store, start.resources[rank].host, rank, *sizes, nccl=start.nccl)
    warm_up_collectives(ranks, "cpu")
    sender.put(messages.Joined(rank, "gloo"))
    if start.nccl:
        warm_up_collectives(ranks, "cuda")
        sender.put(messages.Joined(rank, "NCCL"))
    return ranks


def _on_this_machine(files: ModelFiles) -> ModelFiles:
    """Find the model here. On another node than the engine's, that may mean a download."""
    if files.folder.is_dir():
        return files
    if files.snapshot:  # whose folder is named after its commit
        return ModelFiles.open(files.name, files.folder.name, files.snapshot.cache_dir)
    raise errors.ModelLoadError(
        f"{files.folder} is missing on {os.uname().nodename}. Put the model at that path on "
        "every machine, or give its hub name."
    )


def _serve_calls(rank: int, worker: Worker, calls: zmq.Socket, sender: ReportSender) -> None:
    reports_tokens = worker.ranks.tensor.is_first and worker.ranks.pipeline.is_last
    while True:
        match messages.unpack_call(calls.recv()):
            case messages.ExecuteModel(step):
                worker.execute_model(step)
            case messages.SampleTokens(call_id, bitmask):
                future = worker.sample_tokens(bitmask)
                if reports_tokens:
                    sender.put((call_id, future))
            case messages.StartTransfers(transfers):
                worker.start_transfers(transfers)
            case messages.Rpc(may_fail=True) as call:
                sender.put(_try_call(rank, worker, call))
            case messages.Rpc(call_id, method, args, reply_rank):
                value = getattr(worker, method)(*args)
                if reply_rank in (None, rank):
                    sender.put(messages.RpcReply(call_id, rank, value))


def _try_call(rank: int, worker: Worker, call: messages.Rpc) -> messages.RpcReply:
    try:
        value = getattr(worker, call.method)(*call.args)
        return messages.RpcReply(call.id, rank, Raw(pack(value)))  # which may fail too
    except Exception as error:
        return messages.RpcReply(call.id, rank, None, RemoteError.of(error))


def _failure(rank: int, error: Exception) -> messages.Failed:
    name = type(error).__name__
    trace = None if type(error) is getattr(errors, name, None) else traceback.format_exc()
    return messages.Failed(rank, name, str(error), trace)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
