"""The interface between a frontend and its engine."""

from abc import ABC, abstractmethod

from stateline.config.engine import EngineConfig
from stateline.loading.files import ModelFiles
from stateline.protocol.engine_messages import EngineRequest, EngineStats
from stateline.protocol.vocabulary import Vocabulary
from stateline.protocol.worker_messages import ModelFacts


class EngineClient(ABC):
    """Sends commands to an `EngineCore`, which obeys them in order.

    Outputs come from `InprocClient.step`, or from `MultiprocClient.outputs`.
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
    def stats(self) -> EngineStats: ...
