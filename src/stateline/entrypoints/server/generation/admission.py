"""Admission control: decides which requests the queue has room for."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stateline.config import checks
from stateline.config.host_memory import free_host_bytes
from stateline.entrypoints.async_engine import AsyncEngine, OutputStream
from stateline.entrypoints.server.http_errors import HTTPError
from stateline.frontend.request_state import RequestState

_QUEUE_PER_ALLOWANCE = 128  # a client's allowance is this fraction of the queue
_ALLOWANCES = 16  # that may be in use at once
_MEMORY_FOR_IMAGES = 1 / 8  # of what is free at start-up. The engine holds a second copy


class ClientId(NamedTuple):
    """Who sent a request, as far as the server can tell."""

    key_index: int | None  # the API key's place among the server's, if it has any
    address: str | None


class AdmissionController:
    """Bounds the sequences that run or wait, and the memory that their decoded images take.

    When the queue is full, each client still has a small allowance of sequences beyond it. So a
    queue full of batches refuses more batches, and still admits other clients' small requests.
    """

    def __init__(self, engine: AsyncEngine, max_sequences: int) -> None:
        self._engine, self._max_sequences = engine, max_sequences
        self._allowance = math.ceil(max_sequences / _QUEUE_PER_ALLOWANCE)
        self._beyond_queue = Counter[ClientId]()
        self._image_bytes, self._max_image_bytes = 0, _MEMORY_FOR_IMAGES * free_host_bytes()

    def check_room(self, client: ClientId, sequences: int) -> None:
        checks.integer("The number of sequences in a request", sequences, high=self._max_sequences)
        if not (self._fits_queue(sequences) or self._fits_allowance(client, sequences)):
            message = f"The queue is full, at {self._max_sequences} sequences. Try again shortly."
            raise HTTPError(429, message, "rate_limit_exceeded")

    @contextmanager
    def running(self, client: ClientId, requests: list[RequestState]) -> Iterator[OutputStream]:
        """Queue the requests if there is room, as `AsyncEngine.running` does."""
        sequences = sum(len(request.output.outputs) for request in requests)
        self.check_room(client, sequences)
        beyond = 0 if self._fits_queue(sequences) else sequences
        image_bytes = _encoder_input_bytes(requests)
        self._check_room_for_images(image_bytes)
        self._beyond_queue[client] += beyond
        self._image_bytes += image_bytes
        try:
            with self._engine.running(requests) as stream:
                yield stream
        finally:
            self._image_bytes -= image_bytes
            self._beyond_queue[client] -= beyond
            if not self._beyond_queue[client]:
                del self._beyond_queue[client]

    def _check_room_for_images(self, size: int) -> None:
        """A small file may decode to 48 MiB. A request that is alone always has room."""
        if size and self._image_bytes and self._image_bytes + size > self._max_image_bytes:
            limit = f"{self._max_image_bytes / 2**30:,.2f} GiB"
            message = f"The queue is full, at {limit} of decoded images. Try again shortly."
            raise HTTPError(429, message, "rate_limit_exceeded")

    def _fits_queue(self, sequences: int) -> bool:
        return self._engine.open_sequences + sequences <= self._max_sequences

    def _fits_allowance(self, client: ClientId, sequences: int) -> bool:
        return (
            self._beyond_queue[client] + sequences <= self._allowance
            and self._beyond_queue.total() + sequences <= self._allowance * _ALLOWANCES
        )


def _encoder_input_bytes(requests: list[RequestState]) -> int:
    inputs = (given for request in requests for given in request.prompt.encoder_inputs)
    return sum(array.nbytes for given in inputs for array in given.data.values())
