"""What crosses between the two processes."""

from pathlib import Path

import msgspec
import zmq

from stateline.config.engine import EngineConfig
from stateline.grammar.vocabulary import Vocabulary
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.serialization import unpacker
from stateline.protocol.worker_messages import ModelFacts


class Start(msgspec.Struct, tag=True):
    config: EngineConfig
    vocabulary: Vocabulary | None
    registered_models: dict[str, str]
    log_level: int


class Add(msgspec.Struct, tag=True):
    """A prompt and its images cross once, however many choices they have."""

    first: EngineRequest
    ids: list[int]  # of every choice, in order


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class ResetCache(msgspec.Struct, tag=True):
    pass


class Started(msgspec.Struct, tag=True):
    facts: ModelFacts


class Failed(msgspec.Struct, tag=True):
    """The engine can't start, or has lost a rank."""

    error_class: str  # a name in stateline.errors
    message: str


class Stepped(msgspec.Struct, tag=True):
    updates: list[EngineOutput]
    stats: EngineStats


class Alive(msgspec.Struct, tag=True):
    """A heartbeat. It stops if the process does, or if a step never ends."""


decode_command = unpacker(Start | list[Add] | Abort | ResetCache)
decode_report = unpacker(Started | Failed | Stepped | Alive)


def open_sockets(folder: Path, *, sends: str, receives: str) -> tuple[zmq.Socket, zmq.Socket]:
    """Return the sender and the receiver. No send ever blocks, or drops a message."""
    receiver: zmq.Socket = zmq.Context.instance().socket(zmq.PULL)
    receiver.hwm = 0
    receiver.bind(f"ipc://{folder / receives}")
    return open_sender(folder, sends), receiver


def open_sender(folder: Path, name: str) -> zmq.Socket:
    sender: zmq.Socket = zmq.Context.instance().socket(zmq.PUSH)
    sender.hwm = sender.linger = 0
    sender.connect(f"ipc://{folder / name}")
    return sender
