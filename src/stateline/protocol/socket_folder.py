"""The folder for the sockets between processes on one machine."""

import tempfile
from pathlib import Path

import zmq

from stateline.errors import InvalidArgumentError


def make_socket_folder() -> Path:
    """Return a new folder that only this user can enter."""
    folder = Path(tempfile.mkdtemp(prefix="stateline-"))
    if 0 < zmq.IPC_PATH_MAX_LEN < len(bytes(folder / "commands")):  # the longest socket's name
        folder.rmdir()
        raise InvalidArgumentError(
            f"{folder.parent} is too long a path for a socket. Set TMPDIR to a shorter one."
        )
    return folder
