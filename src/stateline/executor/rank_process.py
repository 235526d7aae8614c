"""Starts and ends the process of one rank."""

import os
import subprocess
import sys

_NETWORK_VARIABLES = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_RAS_ENABLE",
    "NCCL_SOCKET_FAMILY",
    "NCCL_SOCKET_IFNAME",
)


def network_settings() -> dict[str, str]:
    """What the user has set on this machine about the sockets of NCCL and gloo."""
    return {name: os.environ[name] for name in _NETWORK_VARIABLES if os.environ.get(name)}


class RankProcess:
    """A handle on a rank's process, held by its parent: the engine, or one of Ray's actors."""

    def start(self, arguments: list[str], environment: dict[str, str]) -> None:
        """Start the rank. This machine's own network settings override `environment`."""
        # As a module of its own, so that the user's script needs no `if __name__` guard.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stateline.executor.rank", *arguments],
            stdin=subprocess.PIPE,  # the rank ends when this closes, however its parent went
            stdout=2,  # to stderr, since stdout is for results
            env=os.environ | environment | network_settings(),
            start_new_session=True,  # Ctrl-C is for the engine to act on
        )

    def wait(self) -> str:
        """Wait for the process to end, and say how it did."""
        status = self._process.wait()
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

    def kill(self) -> None:
        """Send SIGKILL, since a rank has nothing to save and may be stuck in a collective."""
        self._process.kill()

    def end(self) -> None:
        """Kill it, and wait until it has given back its memory."""
        self.kill()
        self._process.communicate()
