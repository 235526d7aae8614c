"""The operations that layers call, and the memory and forward batch that they work on.

`interface/` declares the operations. `torch/` and `triton/` are its two backends.
"""

from stateline.kernels.arena import Arena, PagedKV, Tiles
from stateline.kernels.interface import Kernels
from stateline.kernels.step import (
    CHUNK,
    FOLD,
    RING,
    SPAN_OFFSET,
    UNDO,
    Context,
    Progress,
    Span,
    Step,
)

__all__ = [
    "CHUNK",
    "FOLD",
    "RING",
    "SPAN_OFFSET",
    "UNDO",
    "Arena",
    "Context",
    "Kernels",
    "PagedKV",
    "Progress",
    "Span",
    "Step",
    "Tiles",
]
