"""The streaming engine, which `AsyncLLM` and the server share among one event loop's tasks."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from stateline.config import checks
from stateline.config.arguments import Settings
from stateline.console import logger
from stateline.engine.client.data_parallel import DataParallelClient
from stateline.engine.client.multiprocess import MultiprocClient, SocketClient
from stateline.entrypoints.base_engine import BaseEngine
from stateline.errors import (
    EngineDeadError,
    EngineUnavailableError,
    InvalidArgumentError,
    StatelineError,
)
from stateline.frontend.lengths import SERVER_LIMITS
from stateline.frontend.request_state import RequestState
from stateline.protocol.engine_messages import EngineOutput

_SHORT_ROUND_SECONDS, _LONGEST_REST_SECONDS = 0.015, 0.05


class OutputStream:
    """Yields the choices that have new tokens, numbered through one call's requests.

    The requests' outputs grow whether or not anyone iterates. So a slow reader delays nobody, and
    finds more in each item.
    """

    def __init__(self, requests: list[RequestState]) -> None:
        self.requests = requests
        self.error: StatelineError | None = None
        self._changed: set[int] = set()
        self._is_closed = False
        self._ready = asyncio.Event()

    def put(self, request: RequestState, choice: int) -> None:
        self._changed.add(request.sequence_ids[choice] - self.requests[0].sequence_ids.start)
        self._ready.set()

    def close(self, error: StatelineError | None = None) -> None:
        """End the stream: with the error, or else after one more item."""
        self.error, self._is_closed = self.error or error, True
        self._changed.add(0)
        self._ready.set()

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> list[int]:
        if not self._ready.is_set() and self._has_ended():
            raise StopAsyncIteration
        await self._ready.wait()
        self._ready.clear()
        if self.error:
            raise self.error
        changed, self._changed = self._changed, set()
        return sorted(changed)

    def _has_ended(self) -> bool:
        return self._is_closed or all(request.output.finished for request in self.requests)


class AsyncEngine(BaseEngine[DataParallelClient]):
    """Engines in other processes, and a task that hands their outputs to the open streams.

    It starts the replicas, unless it is given a `relay` to a frontend that has.
    """

    def __init__(self, settings: Settings, relay: SocketClient | None = None) -> None:
        if settings.engine.distributed_executor_backend == "external_launcher":
            raise InvalidArgumentError(
                "distributed_executor_backend='external_launcher' is for LLM, whose processes all "
                "make the same calls. Use 'mp' or 'ray'."
            )
        ranks = range(settings.engine.data_parallel_size)
        # Their processes import torch while the tokenizer loads here.
        engines = [relay] if relay else [MultiprocClient() for _ in ranks]
        client = DataParallelClient(engines, by_prefix=settings.engine.enable_prefix_caching)
        try:
            super().__init__(settings, client)
        except BaseException:
            client.close()
            raise
        if self.tokenizer:
            self.tokenizer.limits = SERVER_LIMITS
        self.failure: str | None = None  # why it answers no more
        self.refusal: str | None = None  # why it takes no requests for now
        self._streams: dict[RequestState, OutputStream] = {}
        self._output_task: asyncio.Task[None] | None = None

    @property
    def open_sequences(self) -> int:
        return len(self.outputs.open)

    @contextmanager
    def running(self, requests: list[RequestState]) -> Iterator[OutputStream]:
        """Submit the requests, and on leaving abort whatever is unfinished."""
        self.check_health()
        if self.refusal:
            raise EngineUnavailableError(self.refusal)
        self.listen()
        self.submit(requests, streamed=True)
        for request in requests:
            request.replica = self.client.rank_of(request.sequence_ids.start)
        stream = OutputStream(requests)
        self._streams |= dict.fromkeys(requests, stream)
        try:
            yield stream
        finally:
            self.abort(stream)
            for request in requests:
                del self._streams[request]

    def pin(self, requests: list[RequestState], name: str, rank: object) -> None:
        """Make the requests go to one replica, unless `rank` is None."""
        if rank is not None:
            checked = checks.integer(name, rank, low=0, high=self.config.data_parallel_size - 1)
            for request in requests:
                request.data_parallel_rank = checked

    def abort(self, stream: OutputStream) -> None:
        if sequence_ids := self.outputs.remove(stream.requests, stream.error):
            stream.close()
            if not self.failure:
                self.client.abort(sequence_ids)

    def abort_all(self) -> None:
        """End every open sequence with `finish_reason="abort"`."""
        self.check_health()
        self.client.abort(sequence_ids := list(self.outputs.open))
        self._deliver([EngineOutput(id_, [], [], [], 0.0, "abort") for id_ in sequence_ids])

    def end_streams(self, error: StatelineError) -> None:
        for request in self.outputs.open.values():
            self._streams[request].close(copy(error))

    async def call(self, method: str, *args: object) -> list[Any]:
        """Call a method of every replica, between two steps."""
        self.check_health()
        self.listen()
        return await self.client.call(method, *args)

    def reset_prefix_cache(self) -> None:
        """Commands keep their order, so this takes effect before any later request."""
        self.check_health()
        self.client.reset_prefix_cache()

    def check_health(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)
        self.client.check_health()

    def listen(self) -> None:
        """Start receiving the engine's outputs, in the running event loop."""
        task, loop = self._output_task, asyncio.get_running_loop()
        if self.failure or (task and not task.done() and task.get_loop() is loop):
            return
        self._stop_listening()
        self._output_task = loop.create_task(self._receive_outputs())

    def fail(self, reason: str) -> None:
        """End every open request with an error, and refuse all later ones."""
        self.failure = self.failure or reason
        self.end_streams(EngineDeadError(self.failure))
        for replica in self.client.replicas:
            replica.client.fail_calls(self.failure)

    def close(self) -> None:
        self.fail("The engine has been shut down.")
        self._stop_listening()
        self.client.close()

    def _stop_listening(self) -> None:
        if self._output_task and not self._output_task.get_loop().is_closed():
            self._output_task.cancel()

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        for request, choice, error in self._process(outputs).updates:
            stream = self._streams[request]
            if error:
                stream.close(error)
                self.abort(stream)
            else:
                stream.put(request, choice)

    async def _receive_outputs(self) -> None:
        try:
            async for outputs in self.client.outputs():
                started = time.monotonic()
                self._deliver(outputs)
                await _let_others_run(started)
        except EngineDeadError as error:
            self.fail(str(error))
        except Exception as error:  # or every open request would wait for ever
            logger.exception("The engine's outputs couldn't be processed.")
            self.fail(f"The engine's outputs couldn't be processed: {error!r}.")


async def _let_others_run(round_started: float) -> None:
    """Let the streams send their tokens, and rest afterwards if that round was long.

    A new request takes a dozen turns of the event loop, and without the rest each would wait for
    a whole round. The streams lose nothing: their next chunks hold more tokens.
    """
    await asyncio.sleep(0)
    if (excess := time.monotonic() - round_started - _SHORT_ROUND_SECONDS) > 0:
        await asyncio.sleep(min(excess, _LONGEST_REST_SECONDS))
