"""The interface between a frontend and its engine, and the client for one process."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any

from stateline.config.engine import EngineConfig
from stateline.engine.core import EngineCore
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import EngineOutput, EngineRequest, EngineStats
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import ModelFacts


class EngineClient(ABC):
    """Sends commands to an `EngineCore`, which obeys them in order.

    Outputs come from `InprocClient.step`, or from `outputs` in the other clients.
    """

    @abstractmethod
    def start(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None
    ) -> ModelFacts:
        """Load the model, and wait until it is ready."""

    @abstractmethod
    def add_requests(self, requests: list[EngineRequest]) -> None: ...

    @abstractmethod
    def abort(self, sequence_ids: list[int]) -> None: ...

    @abstractmethod
    def reset_prefix_cache(self) -> None: ...

    @abstractmethod
    def call(self, method: str, *args: object) -> list[Any] | Awaitable[list[Any]]:
        """Call a method of every `EngineCore` behind this client. The list has their results."""

    @abstractmethod
    def stats(self) -> EngineStats: ...


class InprocClient(EngineClient):
    """Calls an engine in this process, which the caller steps. It serves one batch at a time."""

    core: EngineCore

    @property
    def has_work(self) -> bool:
        return self.core.has_work

    def start(
        self, config: EngineConfig, files: ModelFiles, vocabulary: Vocabulary | None
    ) -> ModelFacts:
        self.core = EngineCore(config, files, vocabulary)
        return self.core.facts

    def add_requests(self, requests: list[EngineRequest]) -> None:
        """Queue the requests, and wait for their grammars: a bad one raises before any work."""
        self.core.add_requests(requests)
        self.core.await_grammars()

    def step(self) -> list[EngineOutput]:
        return self.core.step()

    def abort(self, sequence_ids: list[int]) -> None:
        self.core.abort(sequence_ids)

    def reset_prefix_cache(self) -> None:
        self.core.reset()  # nothing is running, and unlike an eviction this is safe from Ctrl-C

    def call(self, method: str, *args: object) -> list[Any]:
        return [getattr(self.core, method)(*args)]

    def stats(self) -> EngineStats:
        return self.core.stats()
