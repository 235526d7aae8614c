"""What the engine needs of its workers. A `Worker` has it, and so has a whole set of ranks."""

from typing import Protocol

from stateline.cache.layout import Layout
from stateline.plan import ModelFacts, StepPlan, StepResult, TokenMasks


class Pending(Protocol):
    def wait(self) -> StepResult: ...


class Workers(Protocol):
    """Only `drafts` and a result's `wait` block."""

    facts: ModelFacts
    layout: Layout
    pages: int

    def submit(self, plan: StepPlan) -> Pending: ...
    def launch(self, plan: StepPlan) -> None: ...
    def drafts(self) -> dict[int, list[int]]: ...
    def sample(self, masks: TokenMasks | None) -> Pending: ...
