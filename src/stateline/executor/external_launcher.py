"""One worker in each process that torchrun or its like has started, each with its own engine."""

import itertools
import os
import socket
from dataclasses import dataclass

import torch
import torch.distributed as dist

from stateline.config import checks
from stateline.config.engine import EngineConfig
from stateline.distributed import Ranks
from stateline.distributed.join import join, warm_up_collectives
from stateline.errors import InvalidArgumentError
from stateline.executor.base import OutputFuture
from stateline.executor.rank_launcher import LOOPBACK, sharing_gpu
from stateline.executor.uniproc import UniProcExecutor
from stateline.loading.files import ModelFiles
from stateline.protocol.serialization import pack, unpacker
from stateline.protocol.worker_messages import GrammarBitmask, ModelRunnerOutput
from stateline.worker.startup.device import choose_device

_engine_numbers = itertools.count()  # a second engine must not find the first one's keys
_unpack_output = unpacker(ModelRunnerOutput)


class ExternalLauncherExecutor(UniProcExecutor):
    """Neighbouring processes share a model. They make the same calls, and so schedule alike."""

    def __init__(self, config: EngineConfig, files: ModelFiles) -> None:
        super().__init__(config, files, _join_neighbours(config))

    def sample_tokens(self, bitmask: GrammarBitmask | None) -> OutputFuture:
        return _SharedOutput(super().sample_tokens(bitmask), self.worker.ranks)

    def shared_seed(self, seed: int) -> int:
        return self.worker.ranks.gather(seed)[0]


@dataclass
class _SharedOutput:
    """One rank's output, for all. Only a last stage samples, and timings differ between ranks."""

    own: OutputFuture
    ranks: Ranks

    def result(self) -> ModelRunnerOutput:
        tensor, pipeline = self.ranks.tensor, self.ranks.pipeline
        packed = pack(self.own.result()) if tensor.is_first and pipeline.is_last else b""
        shared = torch.zeros(max(self.ranks.gather(len(packed))), dtype=torch.uint8)
        shared.numpy().data[: len(packed)] = packed
        return _unpack_output(tensor.all_reduce(pipeline.all_reduce(shared)).numpy().tobytes())


def _join_neighbours(config: EngineConfig) -> Ranks:
    sizes = config.tensor_parallel_size, config.pipeline_parallel_size
    size, is_joined = sizes[0] * sizes[1], dist.is_initialized()
    processes = dist.get_world_size() if is_joined else _variable("WORLD_SIZE")
    if processes % size:
        raise InvalidArgumentError(
            f"The parallel sizes need {size} processes for each copy of the model, but the "
            f"launcher started {processes}. Start a multiple of {size}."
        )
    if is_joined:
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    else:
        store, rank, _ = next(dist.rendezvous("env://"))
    copy, own_rank = divmod(rank, size)
    store = dist.PrefixStore(f"stateline/{next(_engine_numbers)}/{copy}", store)
    spans_machines = "LOCAL_WORLD_SIZE" in os.environ and _variable("LOCAL_WORLD_SIZE") % size
    host = socket.gethostname() if spans_machines else LOOPBACK
    nccl = choose_device(config).type == "cuda" and not sharing_gpu()
    ranks = join(store, host, own_rank, *sizes, nccl=nccl)
    warm_up_collectives(ranks, "cuda" if nccl else "cpu")
    return ranks


def _variable(name: str) -> int:
    if not (value := os.environ.get(name, "")).isdecimal():
        raise checks.invalid(f"For 'external_launcher', {name}", "set, as torchrun sets it", value)
    return int(value)
