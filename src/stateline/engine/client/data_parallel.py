"""Data parallelism: replicas of the engine, each in a process of its own, behind one client."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Raw

from stateline.config.engine import EngineConfig
from stateline.config.host_memory import require_room_for_host_tiers
from stateline.console import logger
from stateline.engine.client.backlog import OutputBacklog
from stateline.engine.client.core_client import EngineClient
from stateline.engine.client.multiprocess import SocketClient
from stateline.engine.client.router import Router
from stateline.errors import EngineDeadError, StatelineError
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.serialization import pack
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import ModelFacts


@dataclass
class Replica:
    """One engine, with the sequences that it has yet to finish."""

    rank: int
    client: SocketClient
    open: set[int] = field(default_factory=set)

    def await_ready(self) -> ModelFacts:
        try:
            return self.client.await_ready()
        except StatelineError as error:
            if self.rank:  # the first has started, so the cause is this one's own, such as its GPU
                error.args = (f"Replica {self.rank} can't start. {error}",)
            raise


class DataParallelClient(EngineClient):
    """Routes each request to one replica, and sends every other command to all of them.

    A replica that dies fails its own sequences, and is left out from then on. Only the last one's
    death raises `EngineDeadError`. Without `data_parallel_size`, there is one replica.
    """

    def __init__(self, clients: Sequence[SocketClient], *, by_prefix: bool) -> None:
        self.replicas = [Replica(rank, client) for rank, client in enumerate(clients)]
        self.live = dict(enumerate(self.replicas))
        # Given a replica's outputs, a `Relay` takes other frontends' and returns the rest.
        self.divert: Callable[[int, list[EngineOutput]], list[EngineOutput]] | None = None
        self._router = Router(len(clients), by_prefix=by_prefix)
        self._backlog = OutputBacklog()
        self._wake_reader: Callable[..., None] = lambda *_: None

    def start(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None
    ) -> ModelFacts:
        """Start all at once. Each cuts its limits to its own memory, and the tightest hold."""
        require_room_for_host_tiers(config)
        for replica in self.replicas:
            # With one seed, replicas would give the same samples to requests that have none.
            seed = None if config.seed is None else config.seed + replica.rank
            own = replace(config, data_parallel_rank=replica.rank, seed=seed)
            replica.client.begin_start(own, vocabulary)
        facts = [replica.await_ready() for replica in self.replicas]
        return replace(
            min(facts, key=lambda each: each.max_model_len or 0),
            max_encoder_inputs=min(each.max_encoder_inputs for each in facts),
        )

    def add_requests(self, requests: list[EngineRequest]) -> None:
        """A request for a rank that has died goes to another."""
        routed = defaultdict[int, list[EngineRequest]](list)
        loads = {rank: len(replica.open) for rank, replica in self.live.items()}
        for request in requests:
            rank = request.data_parallel_rank
            if rank is None or rank not in loads:
                rank = self._router.route(request, loads)
            routed[rank].append(request)
            loads[rank] += request.params.n
        for rank, own in routed.items():
            self.live[rank].client.add_requests(own)
            self.live[rank].open.update(*(request.sequence_ids for request in own))

    def rank_of(self, sequence_id: int) -> int:
        """Return the replica that an open sequence was sent to."""
        return next(replica.rank for replica in self.replicas if sequence_id in replica.open)

    def abort(self, sequence_ids: list[int]) -> None:
        for replica in self.live.values():
            if own := replica.open.intersection(sequence_ids):
                replica.open -= own
                replica.client.abort(sorted(own))

    def reset_prefix_cache(self) -> None:
        self._router.forget_prefixes()
        for replica in self.live.values():
            replica.client.reset_prefix_cache()

    async def call(self, method: str, *args: object) -> list[Any]:
        """Wait for every replica, even if one fails. Those that die meanwhile are left out."""
        packed = [Raw(pack(each)) for each in args]  # once, since that uses up an iterator
        calls = {rank: replica.client.call(method, *packed) for rank, replica in self.live.items()}
        await asyncio.gather(*calls.values(), return_exceptions=True)
        return [result for rank in self.live for result in calls[rank].result()]

    def stats(self) -> EngineStats:
        return EngineStats.total(self.stats_by_replica())

    def stats_by_replica(self) -> list[EngineStats]:
        """A dead replica keeps its counters, and has no load."""
        return [
            stats if rank in self.live else replace(stats, running=0, waiting=0, arena_usage=0.0)
            for rank, stats in enumerate(replica.client.stats() for replica in self.replicas)
        ]

    async def outputs(self) -> AsyncIterator[list[EngineOutput]]:
        """Yield what has been generated since the last item, until the last replica dies."""
        arrived = asyncio.Event()
        self._wake_reader = lambda *_: arrived.set()
        readers = [asyncio.create_task(self._read(replica)) for replica in self.live.values()]
        for reader in readers:
            reader.add_done_callback(self._wake_reader)
        try:
            while True:
                if outputs := self._backlog.take():
                    yield outputs
                for reader in readers:
                    if reader.done():
                        reader.result()
                await arrived.wait()
                arrived.clear()
        finally:
            for reader in readers:
                reader.cancel()

    def check_health(self) -> None:
        for replica in list(self.live.values()):
            try:
                replica.client.check_health()
            except EngineDeadError as error:
                self._lose(replica, error)

    def close(self) -> None:
        for replica in self.replicas:
            replica.client.close()

    async def _read(self, replica: Replica) -> None:
        try:
            async for outputs in replica.client.outputs():
                self._deliver(replica, outputs)
        except EngineDeadError as error:
            self._lose(replica, error)

    def _deliver(self, replica: Replica, outputs: list[EngineOutput]) -> None:
        replica.open -= {new.sequence_id for new in outputs if new.finish_reason}
        self._backlog.add(self.divert(replica.rank, outputs) if self.divert else outputs)
        self._wake_reader()

    def _lose(self, replica: Replica, error: EngineDeadError) -> None:
        if replica.rank not in self.live:
            return
        if len(self.live) == 1:
            raise error
        del self.live[replica.rank]
        replica.client.fail_calls(str(error))
        replica.client.kill()  # one that has lost a rank still runs
        lost = f"Replica {replica.rank} has died"
        logger.error("%s, and %d of %d go on. %s", lost, len(self.live), len(self.replicas), error)
        cause = f"{lost}. Send the request again."
        self._deliver(replica, [EngineOutput.failed(id_, cause) for id_ in replica.open])
