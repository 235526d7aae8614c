"""One rank's process, as its parent holds it. The parent is the engine, or one of Ray's actors."""

import os
import subprocess
import sys


class RankProcess:
    def start(self, arguments: list[str], environment: dict[str, str]) -> None:
        # As a module of its own, so that the user's script needs no `if __name__` guard.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stateline.executor.rank", *arguments],
            stdin=subprocess.PIPE,  # the rank ends when this closes, however its parent went
            stdout=2,  # what a library prints is no result
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is for the engine to act on
        )

    def wait(self) -> str:
        """Wait for the process to end, and say how it did."""
        status = self._process.wait()
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

    def kill(self) -> None:
        """A rank has nothing to save, and may be stuck in a collective."""
        self._process.kill()

    def end(self) -> None:
        """Kill it, and wait until it has given back its memory."""
        self.kill()
        self._process.communicate()
