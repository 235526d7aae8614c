"""From hidden states to tokens and log-probabilities."""

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Context, Kernels, Progress
from stateline.kernels.interface.core import SamplingRows
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.plan import Admission, TokenMasks
from stateline.sampling_params import SamplingParams
from stateline.worker.adjustments import Biases, Penalties, apply_masks
from stateline.worker.batch import Batch
from stateline.worker.results import PendingResult

ROWS_AT_ONCE = 256  # bounds the memory of logits, for a long scored prompt or a large batch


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

    def admit(self, admissions: list[Admission]) -> None:
        if not admissions:
            return
        for admission in admissions:
            self.params[admission.row] = admission.params
            self.biases.admit(admission)
            self.penalties.admit(admission)
        places = [(admission.row, admission.seed) for admission in admissions]
        rows, seeds = upload(places, self.device).unbind(1)
        settings = [self._settings(admission.params) for admission in admissions]
        self.sampling.settings[rows] = upload(settings, self.device, np.float32)
        self.sampling.seeds[rows] = seeds

    def run(self, hidden: Tensor, batch: Batch, masks: TokenMasks | None = None) -> PendingResult:
        result = PendingResult()
        self._score_prompts(hidden, batch, result)
        rows, tokens = list(batch.decode_rows), list(range(len(batch.decode_rows)))
        for chunk, first_token in batch.chunks:
            if chunk.samples:
                rows.append(chunk.row)
                tokens.append(first_token + len(chunk.token_ids) - 1)
        if len(tokens) < len(hidden):
            hidden = hidden[upload(tokens, self.device)]
        for part in _parts(len(rows)):
            self._sample(hidden[part], rows[part], masks, result)
        return result

    def _sample(
        self, hidden: Tensor, rows: list[int], masks: TokenMasks | None, result: PendingResult
    ) -> None:
        logits = self._logits(hidden)
        # Log-probabilities are the model's own, so they are taken before any adjustment.
        top_counts = {
            index: count
            for index, row in enumerate(rows)
            if (count := self.params[row].logprobs) is not None
        }
        if top_counts:
            scored = upload(list(top_counts), self.device)
            logprobs = logits[scored].log_softmax(1)

        self.biases.apply(logits, rows, self.progress.lengths)
        self.penalties.apply(logits, rows)
        if masks:
            apply_masks(logits, rows, masks)
        device_rows = upload(rows, self.device)
        token_ids = self.kernels.sample(logits, device_rows, self.sampling, self.progress)
        self.penalties.count(token_ids, rows)

        result.add_tokens(rows, token_ids)
        if top_counts:
            scored_rows, counts = [rows[index] for index in top_counts], list(top_counts.values())
            result.add_scores(scored_rows, counts, logprobs, token_ids[scored], of_prompt=False)

    def _score_prompts(self, hidden: Tensor, batch: Batch, result: PendingResult) -> None:
        wanted = [
            (chunk.row, token, target)
            for chunk, first_token in batch.chunks
            for token, target in enumerate(chunk.targets, first_token + chunk.first_scored)
        ]
        for part in _parts(len(wanted)):
            rows = [row for row, _, _ in wanted[part]]
            _, tokens, targets = upload(wanted[part], self.device).unbind(1)
            logprobs = self._logits(hidden[tokens]).log_softmax(1)
            top_counts = [self.params[row].prompt_logprobs or 0 for row in rows]
            result.add_scores(rows, top_counts, logprobs, targets, of_prompt=True)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden, Context(self.kernels))

    def _settings(self, params: SamplingParams) -> tuple[float, float, int, float]:
        top_k = params.top_k if 0 < params.top_k < self.decoder.vocab_size else 0
        temperature = 0 if top_k == 1 else params.temperature  # so that a tie breaks as in greedy
        return temperature, params.min_p, top_k, params.top_p


def _parts(rows: int) -> list[slice]:
    return [slice(first, first + ROWS_AT_ONCE) for first in range(0, rows, ROWS_AT_ONCE)]
