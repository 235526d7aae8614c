"""The operations that layers call. Each has a PyTorch form and a Triton form."""

from stateline.kernels.arena import Arena, PagedKV, Tiles
from stateline.kernels.interface import Kernels, Mamba2Memory, Mamba2Weights, SamplingRows
from stateline.kernels.step import CHUNK, FOLD, RING, UNDO, Progress, Span, Step

__all__ = [
    "CHUNK",
    "FOLD",
    "RING",
    "UNDO",
    "Arena",
    "Kernels",
    "Mamba2Memory",
    "Mamba2Weights",
    "PagedKV",
    "Progress",
    "SamplingRows",
    "Span",
    "Step",
    "Tiles",
]
