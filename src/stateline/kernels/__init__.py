"""The operations that layers call, and the memory and forward batch that they work on.

`interface/` declares the operations. `torch/`, `cpp/` and `triton/` are its backends.
"""

from stateline.kernels.arena import Arena
from stateline.kernels.interface import Kernels
from stateline.kernels.step import Context, Progress, Step

__all__ = ["Arena", "Context", "Kernels", "Progress", "Step"]
