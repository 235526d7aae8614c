"""Decides which drafts to accept."""

import torch
from torch import Tensor

from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import GrammarBitmask
from stateline.worker.input_batch import DraftTokens
from stateline.worker.pending_output import PendingOutput
from stateline.worker.sampling.logits_processors import SamplingMetadata
from stateline.worker.sampling.sampler import Sampler, row_parts


class RejectionSampler:
    """Samples at every draft's position, and accepts drafts until one differs from the sample.

    The sampler's noise depends on seed and position alone, so these are the very tokens that plain
    decoding draws, and no draft probabilities are needed.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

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
        sampler, progress, device = self.sampler, self.sampler.progress, hidden.device
        (fed, counts), device_rows = drafts, upload(rows, device)
        query_len = fed.shape[1]
        offsets = torch.arange(query_len, dtype=torch.int32, device=device)
        real = offsets <= counts[:, None]
        positions = (progress.lengths[device_rows] - counts)[:, None] + offsets
        # The sampling kernel takes each position as a row of its own, in temporary tables.
        owners = device_rows[:, None].expand(-1, query_len).flatten()
        metadata = SamplingMetadata(
            [row for row in rows for _ in range(query_len)],
            torch.arange(len(owners), device=device),
            SamplingRows(*(table[owners] for table in sampler.sampling)),
            progress._replace(lengths=positions.flatten(), last_token_ids=fed.flatten().clone()),
            fed[:, 1:],
        )
        hidden = hidden.where(real[..., None], 0).flatten(0, 1)  # padding may hold anything
        sampled = sampler.draw(hidden, metadata, bitmask, output).view(-1, query_len)

        rejected = (sampled[:, :-1] != fed[:, 1:]) | ~real[:, 1:]
        accepted = (rejected.cumsum(1) == 0).sum(1, keepdim=True)
        # Shortening a row is the whole rollback: later tokens overwrite its KV and its ring.
        progress.lengths[device_rows] = positions.gather(1, accepted)[:, 0]
        progress.last_token_ids[device_rows] = sampled.gather(1, accepted)[:, 0].clamp_(min=0)
        sampler.penalties.count(sampled, rows, accepted)
        output.add_verified(rows, sampled, accepted[:, 0])
