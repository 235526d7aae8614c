"""Side CUDA streams, and the multi-stream overlap of a GEMM with the kernels after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch
from torch import Tensor


@cache
def stream_for(purpose: Literal["capture", "overlap"], device: torch.device) -> torch.cuda.Stream:
    """The process's one stream for a purpose. cuBLAS keeps a workspace for each that it sees."""
    return torch.cuda.Stream(device)


@contextmanager
def multi_stream_linear(x: Tensor, weight: Tensor, late: int) -> Iterator[Tensor]:
    """Yield x @ weight.T, with its first `late` columns computed on a side stream.

    Those columns may be read only after the `with`.
    """
    out = x.new_empty(len(x), len(weight))
    main, side = torch.cuda.current_stream(), stream_for("overlap", x.device)
    torch.mm(x, weight[late:].T, out=out[:, late:])
    side.wait_stream(main)
    with torch.cuda.stream(side):
        torch.mm(x, weight[:late].T, out=out[:, :late])
    try:
        yield out
    finally:
        main.wait_stream(side)
