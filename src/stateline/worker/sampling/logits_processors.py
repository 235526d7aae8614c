"""Logits processors, which change logits in place: biases, `min_tokens`, penalties and grammars."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from stateline.kernels import Progress
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import MAX_LENGTH, GrammarBitmask, NewSequence

LEAST_LOGIT = -1e30  # finite, so that a token can still be drawn if every one is banned


class SamplingMetadata(NamedTuple):
    """Which sequence each position of a batch of logits belongs to, and how it is sampled."""

    rows: list[int]  # by position; a row that verifies drafts is there `query_len` times
    indices: Tensor  # by position, into the tables of `sampling` and `progress`
    sampling: SamplingRows
    progress: Progress
    drafts: Tensor | None = None  # [row, draft]

    @property
    def query_len(self) -> int:
        return 1 if self.drafts is None else self.drafts.shape[1] + 1


class LogitsProcessor(Protocol):
    """Changes the logits of the rows whose parameters ask for it."""

    def add_sequence(self, new: NewSequence) -> None: ...
    def apply(self, logits: Tensor, metadata: SamplingMetadata) -> None: ...


class LogitBias:
    """`logit_bias`, and `min_tokens` as a bias of -inf on the stop tokens until some length."""

    def __init__(self) -> None:
        self.entries: dict[int, np.ndarray] = {}  # by row: (token id, amount, until) each

    def add_sequence(self, new: NewSequence) -> None:
        params = new.params
        entries = [(token, bias, MAX_LENGTH) for token, bias in (params.logit_bias or {}).items()]
        if params.min_tokens:
            until = new.prompt_length + params.min_tokens
            entries += [(token, -math.inf, until) for token in new.stop_token_ids]
        self.entries.pop(new.row, None)
        if entries:
            self.entries[new.row] = np.array(entries)

    def apply(self, logits: Tensor, metadata: SamplingMetadata) -> None:
        found = [(index, row) for index, row in enumerate(metadata.rows) if row in self.entries]
        if not found:
            return
        entries = [self.entries[row] for _, row in found]
        owners = np.repeat(found, [len(of_row) for of_row in entries], axis=0)
        table = upload(np.hstack((owners, np.vstack(entries))), logits.device, np.float64)
        index, _, token, amount, until = table.unbind(1)
        lengths = metadata.progress.lengths[metadata.indices[index.long()]]
        amount = amount.float().where(lengths < until, 0)
        logits.view(-1).index_add_(0, (index * logits.shape[1] + token).long(), amount)


class Penalties:
    """The repetition penalty, on prompt and output, and frequency and presence, on the output."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self.device = device
        self.amounts: dict[int, tuple[float, float, float]] = {}
        # Twice a token's count in the output, plus one if it is in the prompt.
        self.seen = torch.empty(rows, vocab_size, dtype=torch.int32, device=device)

    def add_sequence(self, new: NewSequence) -> None:
        params, row = new.params, new.row
        amounts = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self.amounts.pop(row, None)
        if amounts != (1, 0, 0):
            self.amounts[row] = amounts
            prompt, output = np.split(np.array(new.token_ids), [new.prompt_length])
            prompt = prompt[prompt < self.seen.shape[1]]  # an image's placeholder has no logit
            seen = self.seen[row].zero_().index_fill_(0, upload(prompt, self.device), 1)
            seen.index_add_(0, upload(output, self.device), seen.new_full(output.shape, 2))

    def apply(self, logits: Tensor, metadata: SamplingMetadata) -> None:
        if not (found := self._find(metadata.rows)):
            return
        index, row = upload(found, self.device).unbind(1)
        amounts = upload([self.amounts[row] for _, row in found], self.device, np.float32)
        repetition, frequency, presence = amounts.split(1, dim=1)
        values, seen = logits[index], self.seen[row]
        if metadata.drafts is not None:  # a position has also seen the drafts before it
            query_len = metadata.query_len
            taken = torch.arange(query_len - 1, device=self.device) < index[:, None] % query_len
            seen.scatter_add_(1, metadata.drafts[index // query_len].long(), 2 * taken.int())
        values *= torch.where(values > 0, 1 / repetition, repetition).masked_fill_(seen == 0, 1)
        seen >>= 1
        # On a CPU, `addcmul` rounds an inexact product differently at the end of a tensor.
        logits[index] = values.sub_(seen * frequency).addcmul_(seen.clamp_(max=1), -presence)

    def count(self, token_ids: Tensor, rows: list[int], accepted: Tensor | None = None) -> None:
        """Count sampled `token_ids`, [row, token]: each row's first, and `accepted` more."""
        if found := self._find(rows):
            index, row = upload(found, self.device).unbind(1)
            places = row[:, None] * self.seen.shape[1] + token_ids[index].clamp_(min=0)
            counts = self.seen.new_full(places.shape, 2)
            if accepted is not None:
                counts *= torch.arange(places.shape[1], device=self.device) <= accepted[index]
            self.seen.view(-1).index_add_(0, places.flatten(), counts.flatten())

    def _find(self, rows: list[int]) -> list[tuple[int, int]]:
        return [(index, row) for index, row in enumerate(rows) if row in self.amounts]


def apply_grammar_bitmask(
    logits: Tensor, metadata: SamplingMetadata, bitmask: GrammarBitmask
) -> None:
    """Forbid the tokens that a grammar doesn't allow. It overrides the other processors: if it
    allows only tokens that `min_tokens` has banned, one of those is chosen."""
    rows, first_indices = metadata.rows, bitmask.first_indices
    if not (found := [index for index, row in enumerate(rows) if row in first_indices]):
        return
    own = [first_indices[rows[index]] + index % metadata.query_len for index in found]
    keep_only(logits, found, bitmask.bits[own])


def keep_only(logits: Tensor, found: list[int], allowed: np.ndarray) -> None:
    """At each position in `found`, forbid the tokens whose bit in `allowed` is 0."""
    device = logits.device
    bits = upload(allowed, device, np.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=device)
    forbidden = (bits[:, :, None] >> places & 1).flatten(1)[:, : logits.shape[1]] == 0
    index = upload(found, device)
    logits[index] = logits[index].clamp_(min=LEAST_LOGIT).masked_fill_(forbidden, -math.inf)
