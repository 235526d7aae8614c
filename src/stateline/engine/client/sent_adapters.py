"""Sends each adapter to the engine's process once, and not with every request that uses it."""

import weakref
from dataclasses import replace

from stateline.protocol.adapters import Adapter
from stateline.protocol.client_messages import UpdateAdapters
from stateline.protocol.engine_messages import EngineRequest


class SentAdapters:
    """The frontend's record of the adapters that the engine holds: those that it still has too."""

    def __init__(self) -> None:
        self._sent: dict[bytes, weakref.ref[Adapter]] = {}

    def update_for(self, requests: list[EngineRequest]) -> UpdateAdapters | None:
        """Return what must be sent ahead of these requests, if anything."""
        used = {it.adapter.digest: it.adapter for it in requests if it.adapter}
        added = [adapter for digest, adapter in used.items() if digest not in self._sent]
        self._sent |= {digest: weakref.ref(adapter) for digest, adapter in used.items()}
        dropped = [digest for digest, adapter in self._sent.items() if adapter() is None]
        for digest in dropped:
            del self._sent[digest]
        return UpdateAdapters(added, dropped) if added or dropped else None


class ReceivedAdapters:
    """The engine's side. A sequence keeps its adapter even after that is dropped here."""

    def __init__(self) -> None:
        self._adapters: dict[bytes, Adapter] = {}

    def update(self, update: UpdateAdapters) -> None:
        self._adapters |= {adapter.digest: adapter for adapter in update.added}
        for digest in update.dropped:
            del self._adapters[digest]

    def with_factors(self, request: EngineRequest) -> EngineRequest:
        if request.adapter:
            return replace(request, adapter=self._adapters[request.adapter.digest])
        return request


def without_factors(request: EngineRequest) -> EngineRequest:
    if request.adapter:
        return replace(request, adapter=Adapter(request.adapter.digest, {}))
    return request
