"""The operations that layers call. Each has a PyTorch form and a Triton form."""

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
