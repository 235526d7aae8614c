"""The logits processors for `bad_words` and `allowed_token_ids`."""

import numpy as np
import torch
from torch import Tensor

from stateline.kernels.transfer import upload
from stateline.protocol.worker_messages import NewSequence
from stateline.sampling_params import MAX_BAD_WORD_TOKENS
from stateline.worker.sampling.logits_processors import LEAST_LOGIT, SamplingMetadata, keep_only

_HISTORY = MAX_BAD_WORD_TOKENS - 1
_ANY = -1  # pads a short word on the left
_NOTHING = -2  # pads a short output on the left


class BadWords:
    """Bans a word's last token wherever the output ends with the tokens before it.

    The latest tokens are kept on the device, since the host is a step behind.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self.device = device
        self.words: dict[int, np.ndarray] = {}  # by row: [word, token]
        self.widths: dict[int, int] = {}  # by row: the longest word's tokens
        self.latest = torch.empty(rows, _HISTORY, dtype=torch.int32, device=device)

    def add_sequence(self, new: NewSequence) -> None:
        self.words.pop(new.row, None)
        if words := new.params.bad_words_token_ids:
            padded = [[_ANY] * (MAX_BAD_WORD_TOKENS - len(word)) + word for word in words]
            self.words[new.row] = np.array(padded, np.int32)
            self.widths[new.row] = max(map(len, words))
            output = [_NOTHING] * _HISTORY + new.token_ids[new.prompt_length :]
            self.latest[new.row] = upload(output[-_HISTORY:], self.device, np.int32)

    def apply(self, logits: Tensor, metadata: SamplingMetadata) -> None:
        if not (found := self._find(metadata.rows)):
            return
        index, row = upload(found, self.device).unbind(1)
        latest = self.latest[row]
        if metadata.drafts is not None:  # a position also follows the drafts before it
            drafts = metadata.drafts[index // metadata.query_len]
            latest = _advance(latest, drafts, index[:, None] % metadata.query_len)

        width = max(self.widths[row] for _, row in found)
        listed = [self.words[row][:, -width:] for _, row in found]
        owner = upload(np.repeat(range(len(found)), list(map(len, listed))), self.device)
        words = upload(np.vstack(listed), self.device, np.int32)
        before, last = words[:, :-1], words[:, -1]
        history = latest[:, MAX_BAD_WORD_TOKENS - width :][owner]
        is_due = ((before == history) | (before == _ANY)).all(1)
        logits.view(-1).index_add_(
            0, index[owner] * logits.shape[1] + last, is_due.float() * LEAST_LOGIT
        )

    def record(self, token_ids: Tensor, rows: list[int], accepted: Tensor | None = None) -> None:
        """Note sampled `token_ids`, [row, token]: each row's first, and `accepted` more."""
        if found := self._find(rows):
            index, row = upload(found, self.device).unbind(1)
            count = torch.ones_like(index[:, None]) if accepted is None else accepted[index] + 1
            self.latest[row] = _advance(self.latest[row], token_ids[index], count)

    def _find(self, rows: list[int]) -> list[tuple[int, int]]:
        return [(index, row) for index, row in enumerate(rows) if row in self.words]


def _advance(latest: Tensor, following: Tensor, count: Tensor) -> Tensor:
    """Return each row's latest tokens, once the first `count` of `following` have come."""
    places = count + torch.arange(_HISTORY, device=latest.device)
    return torch.cat((latest, following.int()), 1).gather(1, places)


class AllowedTokens:
    """Forbids every token that isn't in `allowed_token_ids`."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.bits: dict[int, np.ndarray] = {}  # by row, packed as a grammar's bitmask is

    def add_sequence(self, new: NewSequence) -> None:
        self.bits.pop(new.row, None)
        if token_ids := new.params.allowed_token_ids:
            is_allowed = np.zeros(self.vocab_size, bool)
            is_allowed[token_ids] = True
            self.bits[new.row] = np.packbits(is_allowed, bitorder="little")

    def apply(self, logits: Tensor, metadata: SamplingMetadata) -> None:
        rows = metadata.rows
        if found := [index for index, row in enumerate(rows) if row in self.bits]:
            keep_only(logits, found, np.stack([self.bits[rows[index]] for index in found]))
