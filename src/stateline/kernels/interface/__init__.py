"""The interface that every kernel backend implements, and the types of its arguments.

Activations are [token, ...], with the tokens of all spans packed together. Their rows may be
strided, since they are often slices of one projection.
"""

from typing import Protocol

from stateline.kernels.interface.attention import AttentionKernels
from stateline.kernels.interface.basic import BasicKernels
from stateline.kernels.interface.drafts import DraftKernels
from stateline.kernels.interface.experts import ExpertKernels
from stateline.kernels.interface.latent_attention import LatentAttentionKernels
from stateline.kernels.interface.lora import LoRAKernels
from stateline.kernels.interface.recurrent import RecurrentKernels


class Kernels(
    BasicKernels,
    AttentionKernels,
    LatentAttentionKernels,
    RecurrentKernels,
    ExpertKernels,
    DraftKernels,
    LoRAKernels,
    Protocol,
):
    """A kernel backend: every operation that a layer or the worker may call.

    A backend subclasses this, so that mypy checks its signatures. One that changes only a few
    operations subclasses another backend.
    """

    name: str  # "torch", "cpp" or "triton": a quantized format chooses its own kernels by this
    batch_invariant: bool = False  # whether a token's result is independent of the rest of its step
