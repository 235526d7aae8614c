"""A step's results, on their way to the host."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from stateline.kernels.interface.drafts import DraftTokens
from stateline.kernels.sampler_noise import NO_TOKEN
from stateline.protocol.worker_messages import ModelRunnerOutput, TokenLogprobs
from stateline.worker.offload.page_link import CopyEvent
from stateline.worker.sampling.top_logprobs import LogprobsTensors


class PendingOutput:
    """The future of a `ModelRunnerOutput`. Only `draft_token_ids` and `result` wait for the device.

    Each `add_` method queues a copy to the host behind the work that it needs.
    """

    def __init__(self, device: torch.device, timed: bool = False) -> None:
        self._device = device
        self._began = _StreamEvent(device, timed) if timed else None
        self._drafts: _HostCopy | None = None
        self._next_drafts: _HostCopy | None = None
        self._sampled: list[_HostCopy] = []
        self._verified: list[_HostCopy] = []
        self._logprobs: list[_HostCopy] = []
        self._prompt_logprobs: list[_HostCopy] = []
        self.transfers: Sequence[tuple[int, CopyEvent]] = ()  # the host tier's, with their tickets

    def add_drafts(self, rows: list[int], drafts: DraftTokens) -> None:
        self._drafts = _HostCopy(rows, drafts)
        self._drafted = _StreamEvent(self._device)

    def add_next_drafts(self, rows: list[int], drafts: DraftTokens) -> None:
        self._next_drafts = _HostCopy(rows, drafts)

    def add_sampled(self, rows: list[int], token_ids: Tensor) -> None:
        self._sampled.append(_HostCopy(rows, [token_ids[:, None]]))

    def add_verified(self, rows: list[int], token_ids: Tensor, accepted: Tensor) -> None:
        self._verified.append(_HostCopy(rows, [token_ids, accepted]))

    def add_logprobs(self, groups: LogprobsTensors) -> None:
        self._logprobs += (_HostCopy(*group) for group in groups)

    def add_prompt_logprobs(self, groups: LogprobsTensors) -> None:
        self._prompt_logprobs += (_HostCopy(*group) for group in groups)

    def close(self) -> None:
        """Mark the end of the step's work."""
        self._ended = _StreamEvent(self._device, timed=self._began is not None)

    def draft_token_ids(self) -> dict[int, list[int]]:
        assert self._drafts
        self._drafted.wait()
        return _drafts_by_row(self._drafts)

    def result(self) -> ModelRunnerOutput:
        self._ended.wait()
        output = ModelRunnerOutput({}, _by_row(self._logprobs), _by_row(self._prompt_logprobs))
        for copy in self._sampled:
            output.token_ids.update(copy.read())
        for copy in self._verified:
            output.token_ids.update((row, ids[: count + 1]) for row, ids, count in copy.read())
        output.failed = _failed_rows(output)
        if self._drafts:
            output.num_drafts = {row: count for row, _, count in self._drafts.read()}
        if self._next_drafts:
            output.next_drafts = _drafts_by_row(self._next_drafts)
        if self._began:
            output.seconds = self._began.seconds_until(self._ended)
        for ticket, event in self.transfers:
            if not event.query():
                break
            output.ended_transfer = ticket
        return output


class _HostCopy:
    """An asynchronous copy of tensors that have an entry for each of `rows`."""

    def __init__(self, rows: list[int], tensors: Sequence[Tensor]) -> None:
        self.rows, self.tensors = rows, [x.to("cpu", non_blocking=True) for x in tensors]

    def read(self) -> list[tuple]:
        """Each row with its entries. The copy must have finished."""
        return list(zip(self.rows, *(x.tolist() for x in self.tensors), strict=True))


class _StreamEvent:
    """A CUDA event behind all that has been queued so far, or on a CPU the present time."""

    def __init__(self, device: torch.device, timed: bool = False) -> None:
        self.event, self.time = None, time.perf_counter()
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=timed)
            self.event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()

    def seconds_until(self, later: "_StreamEvent") -> float:
        if self.event and later.event:
            return self.event.elapsed_time(later.event) / 1e3
        return later.time - self.time


def _by_row(copies: list[_HostCopy]) -> dict[int, list[TokenLogprobs]]:
    logprobs: dict[int, list[TokenLogprobs]] = {}
    for copy in copies:
        for row, *fields in copy.read():
            logprobs.setdefault(row, []).append(TokenLogprobs(*fields))
    return logprobs


def _drafts_by_row(copy: _HostCopy) -> dict[int, list[int]]:
    return {row: token_ids[1 : 1 + count] for row, token_ids, count in copy.read()}


def _failed_rows(output: ModelRunnerOutput) -> set[int]:
    """The rows whose logits held a NaN or an infinity."""
    sampled = {row for row, token_ids in output.token_ids.items() if token_ids[-1] == NO_TOKEN}
    return sampled.union(
        row
        for row, logprobs in output.prompt_logprobs.items()
        if any(math.isnan(each.logprob) for each in logprobs)
    )
