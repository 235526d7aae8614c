"""What crosses between a frontend's process and its engine's."""

from typing import Any

from msgspec import Struct

from stateline.config.engine import EngineConfig
from stateline.protocol.adapters import Adapter
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.remote_errors import RemoteError
from stateline.protocol.serialization import unpacker
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import ModelFacts


class StartEngine(Struct, tag=True):
    config: EngineConfig
    vocabulary: Vocabulary | None
    registered_models: dict[str, str]
    log_level: int
    logs_times: bool


class AddRequests(Struct, tag=True):
    requests: list[EngineRequest]


class UpdateAdapters(Struct, tag=True):
    """Precedes the requests that need it, which then name an adapter by its digest alone."""

    added: list[Adapter]
    dropped: list[bytes]


class Abort(Struct, tag=True):
    sequence_ids: list[int]


class ResetPrefixCache(Struct, tag=True):
    pass


class CallEngine(Struct, tag=True):
    """Calls a method of `EngineCore`, between two steps."""

    id: int
    method: str
    args: list[Any]


class CallReturned(Struct, tag=True):
    call_id: int
    packed_value: bytes = b""  # apart, so that a value that can't be read fails only its call
    error: RemoteError | None = None


class EngineReady(Struct, tag=True):
    facts: ModelFacts


class EngineFailed(Struct, tag=True):
    """The engine can't start, or has lost a rank."""

    error_class: str  # a name in stateline.errors
    message: str


class StepOutputs(Struct, tag=True):
    outputs: list[EngineOutput]
    stats: EngineStats


class Alive(Struct, tag=True):
    """A heartbeat. It stops if the process does, or if a step never ends."""


EngineCommand = StartEngine | UpdateAdapters | AddRequests | Abort | ResetPrefixCache | CallEngine
EngineReport = EngineReady | EngineFailed | StepOutputs | Alive | CallReturned

unpack_command = unpacker(EngineCommand)
unpack_value = unpacker(Any)
unpack_report = unpacker(EngineReport)
