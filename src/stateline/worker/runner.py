"""Runs steps over one arena."""

from torch import Tensor

from stateline.config import SpeculativeConfig
from stateline.kernels import Arena, Kernels
from stateline.layers.decoder import Decoder
from stateline.plan import StepPlan, TokenMasks
from stateline.worker.batch import Batch
from stateline.worker.forward import Forward
from stateline.worker.graphs import DecodeGraphs
from stateline.worker.results import PendingResult
from stateline.worker.sampler import Sampler


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        arena: Arena,
        speculation: SpeculativeConfig | None = None,
        draft: Decoder | None = None,
    ) -> None:
        self.forward = Forward(decoder, kernels, arena)
        self.sampler = Sampler(decoder, kernels, self.forward.progress)
        self.graphs: DecodeGraphs | None = None
        self._unsampled: tuple[Tensor, Batch] | None = None

    def capture_graphs(self, rows: int, token_budget: int) -> None:
        self.graphs = DecodeGraphs(self.forward, min(rows, token_budget))

    def submit(self, plan: StepPlan) -> PendingResult:
        """Queue the step on the device, without waiting for it or for the step before."""
        self.launch(plan)
        return self.sample(None)

    def launch(self, plan: StepPlan) -> None:
        """Queue the forward pass alone. `sample` must follow before the next one."""
        self.forward.update_rows(plan)
        self.sampler.admit(plan.admissions)
        batch = Batch(plan, self.forward.cross)
        if self.graphs and batch.singles == batch.tokens:
            self._unsampled = self.graphs.run(batch), batch
        else:
            self._unsampled = self.forward.run(batch), batch

    def drafts(self) -> dict[int, list[int]]:
        """The launched step's drafts by row, which a grammar needs for its masks."""
        return {}

    def sample(self, masks: TokenMasks | None) -> PendingResult:
        assert self._unsampled
        (hidden, batch), self._unsampled = self._unsampled, None
        return self.sampler.run(hidden, batch, masks)
