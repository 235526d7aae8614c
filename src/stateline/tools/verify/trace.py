"""What one side computed for one prompt, and how far two sides are apart."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

TOP = 20  # the likeliest tokens at each position, whose log-probabilities are compared


class Top(NamedTuple):
    """The likeliest tokens and their logprobs, both as [position, rank]."""

    token_ids: Tensor
    logprobs: Tensor

    def rows(self, which: slice) -> "Top":
        return Top(self.token_ids[which], self.logprobs[which])

    def of(self, token_ids: Tensor, at_most: Tensor) -> Tensor:
        """Look up the logprobs of `token_ids`.

        An unlisted token gets the lowest listed logprob, or `at_most` if that is lower.
        """
        listed = token_ids[:, :, None] == self.token_ids[:, None, :]
        found = self.logprobs[:, None, :].where(listed, 0).sum(2)
        return found.where(listed.any(2), at_most.minimum(self.logprobs[:, -1:]))


@dataclass
class Trace:
    """The tokens, logprobs and layer inputs that one side computed for one prompt."""

    chosen: list[int]  # the token that this side takes at each position of the output
    top: Top  # for the prompt, if it was scored, and then for the output
    # [token, channel] on its way into each layer, and then into the final norm.
    streams: list[Tensor] = field(default_factory=list)
    encoded: Tensor | None = None

    @property
    def decoded(self) -> Tensor:
        """Marks the positions of `top` that come from decoding: the output's, but for its first."""
        count = len(self.top.logprobs)
        return torch.arange(count) > count - len(self.chosen)

    @property
    def prompt_top(self) -> Top:
        return self.top.rows(slice(-len(self.chosen)))

    @property
    def output_top(self) -> Top:
        return self.top.rows(slice(-len(self.chosen), None))


def logprob_errors(one: Top, other: Top) -> Tensor:
    """Return each position's RMS difference in logprobs, over both sides' likeliest tokens."""
    shared = slice(min(len(one.logprobs), len(other.logprobs)))
    one, other = one.rows(shared), other.rows(shared)
    differences = [
        ours.logprobs - theirs.of(*ours) for ours, theirs in ((one, other), (other, one))
    ]
    return torch.cat(differences, dim=1).square().mean(1).sqrt()


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return each token's relative L2 error."""
    lengths = expected.double().norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return ((found.double() - expected).norm(dim=1) / lengths).float()
