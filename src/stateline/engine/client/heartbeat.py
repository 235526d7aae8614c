"""Tells the frontend that the engine's process is running, and that its steps come to an end."""

import threading
import time
from pathlib import Path

from stateline.engine.client.sockets import open_sender
from stateline.protocol.client_messages import Alive
from stateline.protocol.serialization import pack

# A step that takes longer has hung, in a kernel or in waiting for another rank.
GPU_STEP_SECONDS, CPU_STEP_SECONDS = 120, 1800
_INTERVAL_SECONDS = 0.5


class Heartbeat:
    """Beats from a thread, so that a slow step isn't taken for a stopped process."""

    def __init__(self, folder: Path, *, on_gpu: bool) -> None:
        self._most_beats = (GPU_STEP_SECONDS if on_gpu else CPU_STEP_SECONDS) / _INTERVAL_SECONDS
        self._beats = 0  # since the step loop last came round
        threading.Thread(target=self._beat, args=[folder], daemon=True).start()

    def note_progress(self) -> None:
        self._beats = 0

    def _beat(self, folder: Path) -> None:
        reports = open_sender(folder, "reports")
        while True:
            time.sleep(_INTERVAL_SECONDS)
            self._beats += 1
            if self._beats <= self._most_beats:
                reports.send(pack(Alive()))
