"""From hidden states to tokens and log-probabilities."""

import numpy as np
import torch
from torch import Tensor

from stateline.config.engine import LogprobsMode
from stateline.kernels import Context, Kernels, Progress
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.transfer import upload
from stateline.layers.decoder import Decoder
from stateline.protocol.worker_messages import GrammarBitmask, NewSequence, PrefillChunk
from stateline.sampling_params import SamplingParams
from stateline.worker.pending_output import PendingOutput
from stateline.worker.sampling.logits_processors import (
    LogitBias,
    LogitsProcessor,
    Penalties,
    SamplingMetadata,
    apply_grammar_bitmask,
)
from stateline.worker.sampling.token_bans import AllowedTokens, BadWords
from stateline.worker.sampling.top_logprobs import TopLogprobs, as_sampled, gather_logprobs

ROWS_AT_ONCE = 256  # bounds the memory of logits, for a long scored prompt or a large batch
MOST_ROWS_AT_ONCE = 2 * ROWS_AT_ONCE  # if their logits are never copied


class Sampler:
    """Computes logits, runs the logits processors, and draws tokens with each row's settings."""

    def __init__(
        self, decoder: Decoder, kernels: Kernels, progress: Progress, logprobs_mode: LogprobsMode
    ) -> None:
        self.reports_processed = logprobs_mode.startswith("processed")
        self.reports_logits = logprobs_mode.endswith("logits")
        self.decoder = decoder
        self.kernels = kernels
        self.progress = progress
        self.device = progress.lengths.device
        rows = len(progress.lengths)
        self.sampling = SamplingRows(
            torch.zeros(rows, 4, dtype=torch.float32, device=self.device),
            torch.zeros(rows, dtype=torch.int64, device=self.device),
        )
        self.logit_bias = LogitBias()
        self.penalties = Penalties(rows, decoder.vocab_size, self.device)
        self.bad_words = BadWords(rows, self.device)
        self.allowed_tokens = AllowedTokens(decoder.vocab_size)
        # In the order that they run in: a later one overrides an earlier one's bans.
        self.processors: tuple[LogitsProcessor, ...] = (
            self.logit_bias,
            self.penalties,
            self.bad_words,
            self.allowed_tokens,
        )
        self.params: dict[int, SamplingParams] = {}  # by row
        self._last_rows: list[int] = []
        self._last_indices = torch.empty(0)

    def add_sequences(self, new_sequences: list[NewSequence]) -> None:
        if not new_sequences:
            return
        for new in new_sequences:
            self.params[new.row] = new.params
            for processor in self.processors:
                processor.add_sequence(new)
        rows, seeds = upload([(new.row, new.seed) for new in new_sequences], self.device).unbind(1)
        settings = [self._settings(new.params) for new in new_sequences]
        self.sampling.settings[rows] = upload(settings, self.device, np.float32)
        self.sampling.seeds[rows] = seeds

    def sample(
        self, hidden: Tensor, rows: list[int], bitmask: GrammarBitmask | None, output: PendingOutput
    ) -> None:
        """Sample one token for each of `rows`, from the first hidden states."""
        # Logits that are never copied leave room for more, which saves reading the head again.
        doubled = len(rows) > ROWS_AT_ONCE and not (bitmask or self._copies_logits(rows))
        for part in row_parts(len(rows), most=MOST_ROWS_AT_ONCE if doubled else ROWS_AT_ONCE):
            own = rows[part]
            metadata = SamplingMetadata(own, self._indices(own), self.sampling, self.progress)
            token_ids = self.draw(hidden[part], metadata, bitmask, output)
            self.record(token_ids[:, None], own)
            output.add_sampled(own, token_ids)

    def draw(
        self,
        hidden: Tensor,
        metadata: SamplingMetadata,
        bitmask: GrammarBitmask | None,
        output: PendingOutput,
    ) -> Tensor:
        """Draw a token from each hidden state, and add the requested logprobs to `output`."""
        logits, rows = self._logits(hidden), metadata.rows
        tops = {
            index: tuple(params.logprob_token_ids or ()) or params.logprobs
            for index, row in enumerate(rows)
            if (params := self.params[row]).logprobs is not None
        }
        if tops:
            scored = upload(list(tops), self.device)
            if not self.reports_processed:
                logprobs = self._reported(logits[scored])

        for processor in self.processors:
            processor.apply(logits, metadata)
        if bitmask:
            apply_grammar_bitmask(logits, metadata, bitmask)
        token_ids = self.kernels.sample(
            logits, metadata.indices, metadata.sampling, metadata.progress
        )
        if tops:
            if self.reports_processed:
                settings = [self._filters(self.params[rows[index]]) for index in tops]
                kept = as_sampled(logits[scored], token_ids[scored], settings, self.kernels)
                logprobs = self._reported(kept)
            requests = [(rows[index], top) for index, top in tops.items()]
            output.add_logprobs(gather_logprobs(logprobs, token_ids[scored], requests))
        return token_ids

    def record(self, token_ids: Tensor, rows: list[int], accepted: Tensor | None = None) -> None:
        """Tell the processors that depend on the output which tokens have joined it."""
        self.penalties.count(token_ids, rows, accepted)
        self.bad_words.record(token_ids, rows, accepted)

    def score_prompts(
        self, hidden: Tensor, chunks: list[PrefillChunk], output: PendingOutput
    ) -> None:
        """Compute prompt logprobs, from one hidden state for each of the chunks' targets."""
        targets = [target for chunk in chunks for target in chunk.targets]
        requests: list[tuple[int, TopLogprobs]] = []
        for chunk in chunks:
            top = self.params[chunk.row].prompt_logprobs or 0
            requests += [(chunk.row, top)] * len(chunk.targets)
        for part in row_parts(len(targets)):
            token_ids = upload(targets[part], self.device)
            logprobs = self._reported(self._logits(hidden[part]))
            output.add_prompt_logprobs(gather_logprobs(logprobs, token_ids, requests[part]))

    def _indices(self, rows: list[int]) -> Tensor:
        """`rows` on the device. Most steps have the last one's, and an upload delays the head."""
        if rows != self._last_rows:
            self._last_rows, self._last_indices = rows, upload(rows, self.device)
        return self._last_indices

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden, Context(self.kernels))

    def _reported(self, logits: Tensor) -> Tensor:
        return logits if self.reports_logits else self.kernels.log_softmax(logits)

    def _copies_logits(self, rows: list[int]) -> bool:
        changed = self.penalties.amounts.keys() | self.allowed_tokens.bits.keys()
        return any(row in changed or self.params[row].logprobs is not None for row in rows)

    def _filters(self, params: SamplingParams) -> tuple[float, float, int, float]:
        top_k = params.top_k if 0 < params.top_k < self.decoder.vocab_size else 0
        return params.temperature, params.min_p, top_k, params.top_p

    def _settings(self, params: SamplingParams) -> tuple[float, float, int, float]:
        temperature, min_p, top_k, top_p = self._filters(params)
        return 0 if top_k == 1 else temperature, min_p, top_k, top_p  # a tie breaks as in greedy


def row_parts(rows: int, query_len: int = 1, most: int = ROWS_AT_ONCE) -> list[slice]:
    """Split rows of `query_len` tokens into parts of at most `most` tokens."""
    size = most // query_len // 4 * 4  # a multiple of 4 keeps each part aligned for Triton
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]
