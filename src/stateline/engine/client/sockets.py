"""The ZeroMQ sockets between a frontend and its engine. No send blocks, or drops a message."""

from pathlib import Path
from typing import Literal

import zmq

Channel = Literal["commands", "reports"]


def open_receiver(folder: Path, channel: Channel) -> zmq.Socket:
    receiver: zmq.Socket = zmq.Context.instance().socket(zmq.PULL)
    receiver.hwm = 0
    receiver.bind(f"ipc://{folder / channel}")
    return receiver


def open_sender(folder: Path, channel: Channel) -> zmq.Socket:
    sender: zmq.Socket = zmq.Context.instance().socket(zmq.PUSH)
    sender.hwm = sender.linger = 0
    sender.connect(f"ipc://{folder / channel}")
    return sender
