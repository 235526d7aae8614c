"""What layers and kernels know about the step that they run in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from stateline.kernels.arena import Arena

if TYPE_CHECKING:
    from stateline.kernels.interface import Kernels

FOLD = 8  # a checkpoint moves on when a multiple of this has been passed
UNDO = 1  # a span's newest token is not folded, so it can be taken back
RING = FOLD + UNDO  # entries, without those for drafts; position p is in entry p % their number
CHUNK = 64  # the scan's chunks start at multiples of this; FOLD divides it

T = TypeVar("T")


class Span(NamedTuple):
    """One sequence's tokens in a step: a row of `Step.spans`. The device fills the last three."""

    row: int  # in the worker's persistent tables
    first_token: int
    size: int  # 0 for padding
    first_block: int
    settled: int  # how many of its tokens may be folded; -1 if not even those before it may
    start: int  # the position of the first token
    folded: int  # the checkpoint's position; at 0 there is none, and the state is zero
    fold_to: int  # where this step leaves the checkpoint


class Run(NamedTuple):
    """Neighbouring tokens of one sequence, and the keys that they attend to."""

    row: int
    tokens: range
    keys: range


class Progress(NamedTuple):
    """Each row's place, kept on the device because the host plans a step ahead of it."""

    lengths: Tensor
    folded: Tensor  # by a state's first page and not by row, since a state can outlive its row
    last_token_ids: Tensor

    @classmethod
    def of(cls, arena: Arena) -> "Progress":
        rows, pages, device = len(arena.state_table), len(arena.bytes), arena.bytes.device
        return cls(*(torch.zeros(n, dtype=torch.int32, device=device) for n in (rows, pages, rows)))


@dataclass
class Context:
    """All that a layer without memory needs. An encoder gets no more."""

    kernels: "Kernels"


@dataclass
class Step(Context):
    """The forward batch: one step's tokens, and where each sequence's memory is.

    The first `single_token_spans` spans each have `query_len` places, and may not fill them.
    """

    arena: Arena
    spans: Tensor  # [span, field of Span]
    single_token_spans: int
    query_len: int  # 1, unless drafts are verified
    # The work list of the longer spans: (span, n) for the n-th of the chunks that a span touches.
    blocks: Tensor
    token_ids: Tensor  # -1 stands for the row's last sampled token, until `locate` has run
    positions: Tensor
    kv_slots: Tensor  # page * page_tokens + token in the page; -1 for padding
    cross_ranges: Tensor  # [token, (first, end)]: the encoder's keys that each token sees
    # The host's copies. Here a span's start is known only if the host supplied its tokens.
    planned_spans: np.ndarray
    planned_ranges: np.ndarray
    wanted: Tensor | None = None  # the tokens whose final outputs are used, if not all are
    # The decoder sets these two for its layers.
    embedded: Tensor | None = None
    rope_angles: Tensor | None = None  # [token, cosine or sine, frequency]
    _derived: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    @property
    def multi_token_spans(self) -> int:
        return self.spans.shape[0] - self.single_token_spans

    @property
    def ring_entries(self) -> int:
        return RING + 2 * self.arena.layout.drafts

    @cached_property
    def host_spans(self) -> list[Span]:
        """For the PyTorch forms only: on a GPU this waits for the device."""
        return [Span(*fields) for fields in self.spans.tolist()]

    def causal_runs(self, first_span: int) -> list[Run]:
        return [
            Run(
                span.row,
                range(span.first_token, span.first_token + span.size),
                range(span.start + span.size),
            )
            for span in map(Span._make, self.planned_spans[first_span:].tolist())
        ]

    def cross_runs(self, first_span: int) -> list[Run]:
        """Spans cut wherever the range of keys changes, without the tokens that see none."""
        runs, ranges = [], self.planned_ranges
        for row, tokens, _ in self.causal_runs(first_span):
            own = ranges[tokens.start : tokens.stop]
            changes = tokens.start + 1 + np.flatnonzero((own[1:] != own[:-1]).any(axis=1))
            for first, end in pairwise([tokens.start, *changes, tokens.stop]):
                runs.append(Run(row, range(first, end), range(*ranges[first])))
        return [run for run in runs if run.keys]

    def once(self, derive: Callable[["Step"], T]) -> T:
        """Share `derive(self)` among the step's layers."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return self._derived[derive]
