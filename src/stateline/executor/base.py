"""The interface between the engine and its workers, however many there are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from stateline.cache.layout import Layout
from stateline.cache.transfers import PageTransfer
from stateline.errors import InvalidArgumentError
from stateline.protocol.worker_messages import (
    GrammarBitmask,
    ModelFacts,
    ModelRunnerOutput,
    SchedulerOutput,
)

if TYPE_CHECKING:
    from stateline.worker.worker import Worker


class OutputFuture(Protocol):
    """A step that may still be running."""

    def result(self) -> ModelRunnerOutput: ...


class Executor(ABC):
    """Runs each step on every worker. A step is two calls, and neither waits for the device."""

    facts: ModelFacts
    layout: Layout
    pages: int  # in the arena

    @property
    def driver_worker(self) -> "Worker":
        """The worker in this process, as trainers reach it."""
        raise InvalidArgumentError(
            "This engine's workers are in other processes. Reach them through collective_rpc, or "
            "use distributed_executor_backend='external_launcher'."
        )

    @abstractmethod
    def execute_model(self, step: SchedulerOutput) -> None:
        """Launch the forward pass. `sample_tokens` must follow before the next one."""

    @abstractmethod
    def sample_tokens(self, bitmask: GrammarBitmask | None) -> OutputFuture:
        """Launch the sampling of the last forward pass."""

    @abstractmethod
    def collective_rpc(
        self, method: str, args: Sequence[object] = (), reply_rank: int | None = None
    ) -> list[Any]:
        """Call a method of every `Worker`, in order with the steps, and return their results.

        Arguments and results are plain data. With a `reply_rank`, only that one is waited for.
        """

    def try_rpc(self, method: str, args: Sequence[object], timeout: float) -> list[Any]:
        """As `collective_rpc`, for a call that may be long, and may fail without harm."""
        return self.collective_rpc(method, args)

    def shared_seed(self, seed: int) -> int:
        """Return the one seed of all the engines that schedule these workers."""
        return seed

    def start_transfers(self, transfers: list[PageTransfer]) -> None:
        """Launch copies to or from the host tier, between steps."""
        self.collective_rpc("start_transfers", [transfers])

    def draft_token_ids(self) -> dict[int, list[int]]:
        """Wait for the last forward pass's drafts, by row. A grammar needs them for its masks."""
        return self.collective_rpc("draft_token_ids", reply_rank=0)[0]

    def check_health(self) -> None:  # noqa: B027 (a worker in this process can't be lost)
        """Raise `EngineDeadError` if a worker has been lost."""

    def shutdown(self) -> None:  # noqa: B027
        """End the workers' processes, if they have any."""
