"""A step's results, on their way to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from stateline.kernels.transfer import upload
from stateline.plan import Scores, StepResult


class _ScoreTable(NamedTuple):
    rows: list[int]
    columns: list[Tensor]  # the fields of Scores


class PendingResult:
    """Each copy is queued behind the work that it needs. Only `wait` blocks."""

    def __init__(self) -> None:
        self._sampled: list[tuple[list[int], Tensor]] = []
        self._logprobs: list[_ScoreTable] = []
        self._prompt_logprobs: list[_ScoreTable] = []
        self._copied: torch.cuda.Event | None = None

    def add_tokens(self, rows: list[int], token_ids: Tensor) -> None:
        self._sampled.append((rows, self._download(token_ids)[0]))

    def add_scores(
        self,
        rows: list[int],
        top_counts: list[int],
        logprobs: Tensor,
        token_ids: Tensor,
        of_prompt: bool,
    ) -> None:
        # A prompt may hold a token that the head can't produce, such as an image's mark.
        possible = token_ids[:, None] < logprobs.shape[1]
        chosen = logprobs.gather(1, token_ids[:, None].long() * possible).where(
            possible, -torch.inf
        )
        ranks = (logprobs > chosen).sum(1, dtype=torch.int32) + 1
        tables = self._prompt_logprobs if of_prompt else self._logprobs
        # Apart by count, so that one request for the whole vocabulary costs the others nothing.
        for count in set(top_counts):
            members = [index for index, wanted in enumerate(top_counts) if wanted == count]
            at = slice(None) if len(members) == len(rows) else upload(members, logprobs.device)
            top = logprobs[at].topk(count)
            columns = self._download(
                token_ids[at], chosen[at, 0], ranks[at], top.indices, top.values
            )
            tables.append(_ScoreTable([rows[index] for index in members], columns))

    def wait(self) -> StepResult:
        if self._copied:
            self._copied.synchronize()
        result = StepResult({}, dict(_read(self._logprobs)))
        for rows, token_ids in self._sampled:
            result.token_ids.update(zip(rows, token_ids.tolist(), strict=True))
        for row, scores in _read(self._prompt_logprobs):
            result.prompt_logprobs.setdefault(row, []).append(scores)
        return result

    def _download(self, *tensors: Tensor) -> list[Tensor]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if tensors[0].is_cuda:
            self._copied = torch.cuda.current_stream(tensors[0].device).record_event()
        return copies


def _read(tables: list[_ScoreTable]) -> list[tuple[int, Scores]]:
    return [
        (row, Scores(*fields))
        for rows, columns in tables
        for row, *fields in zip(rows, *(column.tolist() for column in columns), strict=True)
    ]
