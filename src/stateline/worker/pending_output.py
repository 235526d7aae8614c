"""A step's results, on their way to the host."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from stateline.kernels.sampler_noise import NO_TOKEN
from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import ModelRunnerOutput, TokenLogprobs
from stateline.worker.input_batch import Proposal

# The tokens to score beside the actual one: so many of the likeliest, or those with these ids.
OtherTokens = int | tuple[int, ...]


class _Table(NamedTuple):
    rows: list[int]
    columns: list[Tensor]

    def read(self) -> list[tuple]:
        return list(zip(self.rows, *(column.tolist() for column in self.columns), strict=True))


class _Moment:
    """When the device has finished all that has been queued so far."""

    def __init__(self, device: torch.device, timed: bool = False) -> None:
        self.event, self.time = None, time.perf_counter()
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=timed)
            self.event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()

    def seconds_until(self, later: "_Moment") -> float:
        if self.event and later.event:
            return self.event.elapsed_time(later.event) / 1e3
        return later.time - self.time


class PendingOutput:
    """Each copy is queued behind the work that it needs. Only `drafts` and `result` block."""

    def __init__(self, device: torch.device, timed: bool = False) -> None:
        self._device = device
        self._began = _Moment(device, timed) if timed else None
        self._proposal = _Table([], [])
        self._sampled: list[_Table] = []
        self._verified: list[_Table] = []
        self._logprobs: list[_Table] = []
        self._prompt_logprobs: list[_Table] = []

    def add_proposal(self, rows: list[int], proposal: Proposal) -> None:
        self._proposal = _download(rows, *proposal)
        self._proposed = _Moment(self._device)

    def add_tokens(self, rows: list[int], token_ids: Tensor) -> None:
        self._sampled.append(_download(rows, token_ids[:, None]))

    def add_verified(self, rows: list[int], token_ids: Tensor, accepted: Tensor) -> None:
        self._verified.append(_download(rows, token_ids, accepted))

    def add_scores(
        self,
        rows: list[int],
        others: list[OtherTokens],
        logprobs: Tensor,
        token_ids: Tensor,
        of_prompt: bool,
    ) -> None:
        # A prompt may hold a token that the head can't produce, such as an image's mark.
        possible = (token_ids[:, None] >= 0) & (token_ids[:, None] < logprobs.shape[1])
        chosen = logprobs.gather(1, token_ids[:, None].long() * possible).where(
            possible, -torch.inf
        )
        ranks = (logprobs > chosen).sum(1, dtype=torch.int32) + 1
        tables = self._prompt_logprobs if of_prompt else self._logprobs
        # Apart by request, so that one for the whole vocabulary costs the others nothing.
        for asked in set(others):
            members = [index for index, own in enumerate(others) if own == asked]
            at = slice(None) if len(members) == len(rows) else upload(members, logprobs.device)
            fields = token_ids[at], chosen[at, 0], ranks[at], *_score_others(logprobs[at], asked)
            tables.append(_download([rows[index] for index in members], *fields))

    def close(self) -> None:
        self._ended = _Moment(self._device, timed=self._began is not None)

    def drafts(self) -> dict[int, list[int]]:
        self._proposed.wait()
        return {row: token_ids[1 : 1 + count] for row, token_ids, count in self._proposal.read()}

    def result(self) -> ModelRunnerOutput:
        self._ended.wait()
        result = ModelRunnerOutput({}, _scores(self._logprobs), _scores(self._prompt_logprobs))
        for table in self._sampled:
            result.token_ids.update(table.read())
        for table in self._verified:
            result.token_ids.update((row, ids[: count + 1]) for row, ids, count in table.read())
        result.failed = _failed_rows(result)
        result.num_drafts = {row: count for row, _, count in self._proposal.read()}
        if self._began:
            result.seconds = self._began.seconds_until(self._ended)
        return result


def _score_others(logprobs: Tensor, others: OtherTokens) -> tuple[Tensor, ...]:
    """The last fields of `TokenLogprobs`, for each row."""
    if isinstance(others, int):
        top = logprobs.topk(others)
        return top.indices, top.values
    token_ids = upload(list(others), logprobs.device).expand(len(logprobs), -1)
    values = logprobs.gather(1, token_ids)
    ranks = [(logprobs > column[:, None]).sum(1, dtype=torch.int32) + 1 for column in values.T]
    return token_ids, values, torch.stack(ranks, 1)


def _download(rows: list[int], *tensors: Tensor) -> _Table:
    return _Table(rows, [tensor.to("cpu", non_blocking=True) for tensor in tensors])


def _scores(tables: list[_Table]) -> dict[int, list[TokenLogprobs]]:
    by_row: dict[int, list[TokenLogprobs]] = {}
    for table in tables:
        for row, *fields in table.read():
            by_row.setdefault(row, []).append(TokenLogprobs(*fields))
    return by_row


def _failed_rows(result: ModelRunnerOutput) -> set[int]:
    sampled = {row for row, token_ids in result.token_ids.items() if token_ids[-1] == NO_TOKEN}
    return sampled.union(
        row
        for row, scores in result.prompt_logprobs.items()
        if any(math.isnan(each.logprob) for each in scores)
    )
