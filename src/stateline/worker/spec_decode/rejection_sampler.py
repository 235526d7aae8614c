"""Decides which drafts to accept."""

import torch
from torch import Tensor

from stateline.kernels import Progress
from stateline.kernels.interface.drafts import DraftTokens
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import GrammarBitmask
from stateline.worker.pending_output import PendingOutput
from stateline.worker.sampling.logits_processors import SamplingMetadata
from stateline.worker.sampling.sampler import ROWS_AT_ONCE, Sampler, row_parts


class RejectionSampler:
    """Samples at every draft's position, and accepts drafts until one differs from the sample.

    The sampler's noise depends on seed and position alone, so these are the very tokens that plain
    decoding draws, and no draft probabilities are needed.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.indices = torch.arange(ROWS_AT_ONCE, device=sampler.device)

    def verify(
        self,
        hidden: Tensor,
        rows: list[int],
        drafts: DraftTokens,
        bitmask: GrammarBitmask | None,
        output: PendingOutput,
    ) -> None:
        """Verify the drafts of `rows`, whose `query_len` hidden states each come first."""
        query_len = drafts.token_ids.shape[1]
        hidden = hidden[: len(rows) * query_len].unflatten(0, (-1, query_len))
        for part in row_parts(len(rows), query_len):
            own = DraftTokens(drafts.token_ids[part], drafts.counts[part])
            self._verify_part(hidden[part], rows[part], own, bitmask, output)

    def _verify_part(
        self,
        hidden: Tensor,
        rows: list[int],
        drafts: DraftTokens,
        bitmask: GrammarBitmask | None,
        output: PendingOutput,
    ) -> None:
        sampler, kernels, progress = self.sampler, self.sampler.kernels, self.sampler.progress
        device_rows, query_len = upload(rows, hidden.device), drafts.token_ids.shape[1]
        sampling, lengths, real = kernels.expand_rows(
            drafts, device_rows, sampler.sampling, progress
        )
        metadata = SamplingMetadata(
            [row for row in rows for _ in range(query_len)],
            self.indices[: len(lengths)],
            sampling,
            Progress(lengths, torch.empty_like(lengths)),
            drafts.token_ids[:, 1:],
        )
        hidden = hidden.flatten(0, 1).where(real[:, None], 0)  # padding may hold anything
        sampled = sampler.draw(hidden, metadata, bitmask, output).view(-1, query_len)
        accepted = kernels.accept_drafts(drafts, sampled, device_rows, progress)
        sampler.record(sampled, rows, accepted[:, None])
        output.add_verified(rows, sampled, accepted)
