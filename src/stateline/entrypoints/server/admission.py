"""Decides which requests the queue has room for."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from stateline.config import checks
from stateline.entrypoints.async_engine import AsyncEngine, OutputStream
from stateline.entrypoints.server.gate import Client
from stateline.entrypoints.server.refusals import Refusal
from stateline.frontend.request_state import RequestState

_QUEUE_PER_ALLOWANCE = 128
_ALLOWANCES = 16


class Admission:
    """Bounds the sequences that run or wait.

    When the queue is full, each client still has a small allowance of sequences beyond it. So bulk
    gets only more bulk refused, and not others' small requests.
    """

    def __init__(self, driver: AsyncEngine, max_sequences: int) -> None:
        self._driver, self._max_sequences = driver, max_sequences
        self._allowance = math.ceil(max_sequences / _QUEUE_PER_ALLOWANCE)
        self._beyond_queue = Counter[Client]()

    def check_room(self, client: Client, sequences: int) -> None:
        checks.integer("The number of sequences in a request", sequences, high=self._max_sequences)
        if not (self._fits_queue(sequences) or self._fits_allowance(client, sequences)):
            message = f"The queue is full, at {self._max_sequences} sequences. Try again shortly."
            raise Refusal(429, message, "rate_limit_exceeded")

    @contextmanager
    def running(self, client: Client, jobs: list[RequestState]) -> Iterator[OutputStream]:
        """Queue the jobs if there is room, as `AsyncEngine.running` does."""
        sequences = sum(len(job.output.outputs) for job in jobs)
        self.check_room(client, sequences)
        beyond = 0 if self._fits_queue(sequences) else sequences
        self._beyond_queue[client] += beyond
        try:
            with self._driver.running(jobs) as run:
                yield run
        finally:
            self._beyond_queue[client] -= beyond
            if not self._beyond_queue[client]:
                del self._beyond_queue[client]

    def _fits_queue(self, sequences: int) -> bool:
        return self._driver.open_sequences + sequences <= self._max_sequences

    def _fits_allowance(self, client: Client, sequences: int) -> bool:
        return (
            self._beyond_queue[client] + sequences <= self._allowance
            and self._beyond_queue.total() + sequences <= self._allowance * _ALLOWANCES
        )
