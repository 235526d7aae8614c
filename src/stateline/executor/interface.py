"""What the engine needs of its workers. A `Worker` has it, and so has a whole set of ranks."""

from typing import Protocol

from stateline.cache.layout import Layout
from stateline.protocol.worker_messages import (
    GrammarBitmask,
    ModelFacts,
    ModelRunnerOutput,
    SchedulerOutput,
)


class Pending(Protocol):
    def wait(self) -> ModelRunnerOutput: ...


class Workers(Protocol):
    """Only `drafts` and a result's `wait` block."""

    facts: ModelFacts
    layout: Layout
    pages: int

    def submit(self, plan: SchedulerOutput) -> Pending: ...
    def launch(self, plan: SchedulerOutput) -> None: ...
    def drafts(self) -> dict[int, list[int]]: ...
    def sample(self, masks: GrammarBitmask | None) -> Pending: ...
