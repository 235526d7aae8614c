"""From hidden states to tokens and log-probabilities."""

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Context, Kernels, Progress
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.protocol.worker_messages import GrammarBitmask, NewSequence
from stateline.sampling_params import SamplingParams
from stateline.worker.input_batch import InputBatch, Proposal
from stateline.worker.pending_output import OtherTokens, PendingOutput
from stateline.worker.sampling.logits_processors import Biases, Lines, Penalties, apply_masks

ROWS_AT_ONCE = 256  # bounds the memory of logits, for a long scored prompt or a large batch
MOST_ROWS_AT_ONCE = 2 * ROWS_AT_ONCE  # if their logits are never copied


class Sampler:
    def __init__(self, decoder: Decoder, kernels: Kernels, progress: Progress) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.progress = progress
        self.device = progress.lengths.device
        rows = len(progress.lengths)
        self.sampling = SamplingRows(
            torch.zeros(rows, 4, dtype=torch.float32, device=self.device),
            torch.zeros(rows, dtype=torch.int64, device=self.device),
        )
        self.biases = Biases()
        self.penalties = Penalties(rows, decoder.vocab_size, self.device)
        self.params: dict[int, SamplingParams] = {}

    def admit(self, new_sequences: list[NewSequence]) -> None:
        if not new_sequences:
            return
        for new in new_sequences:
            self.params[new.row] = new.params
            self.biases.admit(new)
            self.penalties.admit(new)
        places = [(new.row, new.seed) for new in new_sequences]
        rows, seeds = upload(places, self.device).unbind(1)
        settings = [self._settings(new.params) for new in new_sequences]
        self.sampling.settings[rows] = upload(settings, self.device, np.float32)
        self.sampling.seeds[rows] = seeds

    def run(
        self, hidden: Tensor, batch: InputBatch, masks: GrammarBitmask | None, result: PendingOutput
    ) -> None:
        rows = [chunk.row for chunk, _ in batch.chunks if chunk.samples]
        decoded = len(batch.decode_rows) * batch.query_len
        sampled = decoded + len(rows)
        if batch.chunks:
            self._score_prompts(hidden[sampled:], batch, result)
        if proposal := batch.proposal:
            verified = hidden[:decoded].unflatten(0, (-1, batch.query_len))
            for part in row_parts(len(batch.decode_rows), batch.query_len):
                own = Proposal(*(tensor[part] for tensor in proposal))
                self._verify(verified[part], batch.decode_rows[part], own, masks, result)
            hidden = hidden[decoded:]
        else:
            rows = batch.decode_rows + rows
        # Logits that are never copied leave room for more, which saves reading the head again.
        doubled = len(rows) > ROWS_AT_ONCE and not (masks or self._copies_logits(rows))
        for part in row_parts(len(rows), most=MOST_ROWS_AT_ONCE if doubled else ROWS_AT_ONCE):
            self._sample(hidden[part], rows[part], masks, result)

    def _copies_logits(self, rows: list[int]) -> bool:
        penalised = self.penalties.amounts
        return any(row in penalised or self.params[row].logprobs is not None for row in rows)

    def _sample(
        self, hidden: Tensor, rows: list[int], masks: GrammarBitmask | None, result: PendingOutput
    ) -> None:
        lines = Lines(rows, upload(rows, self.device), self.sampling, self.progress)
        token_ids = self._draw(hidden, lines, masks, result)
        self.penalties.count(token_ids[:, None], rows)
        result.add_tokens(rows, token_ids)

    def _verify(
        self,
        hidden: Tensor,
        rows: list[int],
        proposal: Proposal,
        masks: GrammarBitmask | None,
        result: PendingOutput,
    ) -> None:
        """Sample after every draft, and accept drafts for as long as they are what was sampled.

        The noise depends on the position alone, so these are the tokens that plain steps draw.
        """
        (given, drafts), device_rows = proposal, upload(rows, self.device)
        width, progress = given.shape[1], self.progress
        offsets = torch.arange(width, dtype=torch.int32, device=self.device)
        real = offsets <= drafts[:, None]
        positions = (progress.lengths[device_rows] - drafts)[:, None] + offsets
        # For the kernel, each line is a row of its own.
        owners = device_rows[:, None].expand(-1, width).flatten()
        lines = Lines(
            [row for row in rows for _ in range(width)],
            torch.arange(len(owners), device=self.device),
            SamplingRows(*(table[owners] for table in self.sampling)),
            progress._replace(lengths=positions.flatten(), last_token_ids=given.flatten().clone()),
            given[:, 1:],
        )
        hidden = hidden.where(real[..., None], 0).flatten(0, 1)  # padding may hold anything
        token_ids = self._draw(hidden, lines, masks, result).view(-1, width)

        wrong = (token_ids[:, :-1] != given[:, 1:]) | ~real[:, 1:]
        accepted = (wrong.cumsum(1) == 0).sum(1, keepdim=True)
        progress.lengths[device_rows] = positions.gather(1, accepted)[:, 0]
        progress.last_token_ids[device_rows] = token_ids.gather(1, accepted)[:, 0].clamp_(min=0)
        self.penalties.count(token_ids, rows, accepted)
        result.add_verified(rows, token_ids, accepted[:, 0])

    def _draw(
        self, hidden: Tensor, lines: Lines, masks: GrammarBitmask | None, result: PendingOutput
    ) -> Tensor:
        logits, rows = self._logits(hidden), lines.rows
        # Log-probabilities are the model's own, so they are taken before any adjustment.
        others = {
            index: tuple(params.logprob_token_ids or ()) or params.logprobs
            for index, row in enumerate(rows)
            if (params := self.params[row]).logprobs is not None
        }
        if others:
            scored = upload(list(others), self.device)
            logprobs = logits[scored].log_softmax(1)

        self.biases.apply(logits, lines)
        self.penalties.apply(logits, lines)
        if masks:
            apply_masks(logits, lines, masks)
        token_ids = self.kernels.sample(logits, lines.indices, lines.sampling, lines.progress)
        if others:
            scored_rows, asked = [rows[index] for index in others], list(others.values())
            result.add_scores(scored_rows, asked, logprobs, token_ids[scored], of_prompt=False)
        return token_ids

    def _score_prompts(self, hidden: Tensor, batch: InputBatch, result: PendingOutput) -> None:
        scored = [(chunk.row, target) for chunk, _ in batch.chunks for target in chunk.targets]
        for part in row_parts(len(scored)):
            rows = [row for row, _ in scored[part]]
            targets = upload([target for _, target in scored[part]], self.device)
            logprobs = self._logits(hidden[part]).log_softmax(1)
            top_counts: list[OtherTokens] = [self.params[row].prompt_logprobs or 0 for row in rows]
            result.add_scores(rows, top_counts, logprobs, targets, of_prompt=True)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden, Context(self.kernels))

    def _settings(self, params: SamplingParams) -> tuple[float, float, int, float]:
        top_k = params.top_k if 0 < params.top_k < self.decoder.vocab_size else 0
        temperature = 0 if top_k == 1 else params.temperature  # so that a tie breaks as in greedy
        return temperature, params.min_p, top_k, params.top_p


def row_parts(rows: int, width: int = 1, most: int = ROWS_AT_ONCE) -> list[slice]:
    size = most // width // 4 * 4  # a multiple of 4 keeps each part aligned for Triton
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]
