"""The calls that `MultiprocExecutor` broadcasts to its ranks, and the reports that they return."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from stateline.cache.layout import Layout
from stateline.cache.transfers import PageTransfer
from stateline.config.engine import EngineConfig
from stateline.loading.files import ModelFiles
from stateline.protocol.remote_errors import RemoteError
from stateline.protocol.serialization import unpacker
from stateline.protocol.worker_messages import (
    GrammarBitmask,
    ModelFacts,
    ModelRunnerOutput,
    SchedulerOutput,
)

Library = Literal["gloo", "NCCL"]


class RankResources(Struct):
    """What a rank has of its machine."""

    host: str  # the address that other ranks reach it at
    gpu: int | None
    threads: int


class Start(Struct, tag=True):
    """The first call: all that a rank needs to join the others and start its worker."""

    config: EngineConfig
    files: ModelFiles
    resources: list[RankResources]  # by rank: a stage's ranks are neighbours
    store: str  # where the ranks find each other
    nccl: bool
    registered_models: dict[str, str]
    log_level: int
    working_folder: Path  # the engine's, for relative paths: Ray starts a rank in its own


class ExecuteModel(Struct, tag=True):
    step: SchedulerOutput


class SampleTokens(Struct, tag=True):
    id: int
    bitmask: GrammarBitmask | None


class StartTransfers(Struct, tag=True):
    transfers: list[PageTransfer]


class Rpc(Struct, tag=True):
    id: int
    method: str
    args: list[Any]
    reply_rank: int | None  # None: every rank replies
    may_fail: bool = False  # whether the rank goes on after an error


class Logged(Struct, tag=True):
    level: int
    message: str


class Joined(Struct, tag=True):
    """A rank's first collectives over one library have finished."""

    rank: int
    library: Library


class Started(Struct, tag=True):
    """A rank's worker is ready for steps."""

    rank: int
    facts: ModelFacts
    layout: Layout
    pages: int


class Sampled(Struct, tag=True):
    call_id: int
    rank: int
    value: ModelRunnerOutput


class RpcReply(Struct, tag=True):
    call_id: int
    rank: int
    value: Any
    error: RemoteError | None = None


class Failed(Struct, tag=True):
    rank: int
    error_class: str
    message: str
    traceback: str | None  # None for one of stateline.errors, whose message says it all


Call = Start | ExecuteModel | SampleTokens | StartTransfers | Rpc
Report = Logged | Joined | Started | Sampled | RpcReply | Failed

unpack_call = unpacker(Call)
unpack_report = unpacker(Report)
