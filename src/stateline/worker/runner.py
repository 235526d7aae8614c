"""Runs steps over one arena."""

from stateline.kernels import Arena, Kernels
from stateline.layers.decoder import Decoder
from stateline.plan import StepPlan
from stateline.worker.batch import Batch
from stateline.worker.forward import Forward
from stateline.worker.graphs import DecodeGraphs
from stateline.worker.results import PendingResult
from stateline.worker.sampler import Sampler


class Runner:
    def __init__(self, decoder: Decoder, kernels: Kernels, arena: Arena) -> None:
        self.forward = Forward(decoder, kernels, arena)
        self.sampler = Sampler(decoder, kernels, self.forward.progress)
        self.graphs: DecodeGraphs | None = None

    def capture_graphs(self, largest_batch: int) -> None:
        self.graphs = DecodeGraphs(self.forward, largest_batch)

    def submit(self, plan: StepPlan) -> PendingResult:
        """Queue the step on the device, without waiting for it or for the step before."""
        self.forward.update_rows(plan)
        self.sampler.admit(plan.admissions)
        batch = Batch(plan, self.forward.cross)
        if self.graphs and batch.singles == batch.tokens:
            return self.sampler.run(self.graphs.run(batch), batch)
        return self.sampler.run(self.forward.run(batch), batch)
