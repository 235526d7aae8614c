"""A product whose first outputs are wanted late, and are computed beside the kernels in between.

In a large decoding batch, a product leaves the memory partly idle, and a recurrent layer's other
kernels leave the tensor cores idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stateline.kernels.step import Step
from stateline.kernels.streams import stream_for

_TOKENS = range(192, 513)


def staggering_pays(step: Step) -> bool:
    """Only in a graph, where a second stream costs the host nothing."""
    decoding = (
        step.single_token_spans in _TOKENS and step.query_len == 1 and not step.multi_token_spans
    )
    return decoding and step.spans.is_cuda and torch.cuda.is_current_stream_capturing()


@contextmanager
def staggered_product(x: Tensor, weight: Tensor, late: int) -> Iterator[Tensor]:
    """Yields x @ weight.T. Its first `late` columns are ready only once the block has ended."""
    out = x.new_empty(len(x), len(weight))
    main, side = torch.cuda.current_stream(), stream_for("stagger", x.device)
    torch.mm(x, weight[late:].T, out=out[:, late:])
    side.wait_stream(main)
    with torch.cuda.stream(side):
        torch.mm(x, weight[:late].T, out=out[:, :late])
    try:
        yield out
    finally:
        main.wait_stream(side)
