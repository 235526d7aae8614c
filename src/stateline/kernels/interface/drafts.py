"""The bookkeeping of speculation. Each operation is one launch, since every step pays for it.

Drafts are int32 [row, query_len]: a row's last sampled token, and then its draft tokens.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.basic import SamplingRows
from stateline.kernels.step import Progress, Step


class DraftTokens(NamedTuple):
    """The drafts that the decoding rows verify. They are made on the device, and stay there."""

    token_ids: Tensor  # [row, query_len]: the last sampled token, and then the drafts
    counts: Tensor  # [row]: how many of the drafts are real


class DraftLimits(NamedTuple):
    """Where every row's answer ends, which no draft may pass."""

    max_lengths: Tensor  # [row]
    stop_token_ids: Tensor  # [row, stop], padded with -1


class NgramTable(NamedTuple):
    """Every row's latest tokens, and the n-grams to look for in them."""

    history: Tensor  # [row, entry]: position p is in entry p % their number
    window: int  # how many of the latest tokens are searched
    shortest: int
    longest: int


class DraftKernels(Protocol):
    def shift_tokens(self, x: Tensor | None, window: Tiles, step: Step) -> Tensor:
        """Return each token's predecessor's `x`, or zeros at position 0, and keep the latest `x`.

        The window's one tile holds position p in entry p % its length. Without `x`, every span
        has one token, and the window is only read.
        """

    def lookup_ngrams(
        self, table: NgramTable, rows: Tensor, progress: Progress, query_len: int
    ) -> DraftTokens:
        """Find the longest earlier match of each row's end, and draft what followed it.

        Among equally long matches the latest wins. The last token and the drafts join the history.
        """

    def trim_drafts(
        self, drafts: DraftTokens, rows: Tensor, limits: DraftLimits, progress: Progress
    ) -> Tensor:
        """Return counts that end before a stop token and before a row's last position.

        A recurrent state then never gets past the end of an answer, where it is to be cached.
        """

    def expand_rows(
        self, drafts: DraftTokens, rows: Tensor, sampling: SamplingRows, progress: Progress
    ) -> tuple[SamplingRows, Tensor, Tensor]:
        """Make each verified position a row of its own, for `sample`.

        Return their settings, their lengths, and whether each is real.
        """

    def accept_drafts(
        self, drafts: DraftTokens, sampled: Tensor, rows: Tensor, progress: Progress
    ) -> Tensor:
        """Count the drafts before the first that isn't the `sampled` token, and end each row there.

        Shortening a row is the whole rollback: later tokens overwrite its KV and its ring.
        """
