"""The Triton forms: the GPU's path.

Lengths and counts are never specialised on, so that no step compiles anything new.
"""

from stateline.kernels.triton.attention import attention
from stateline.kernels.triton.rope import rope_and_store
from stateline.kernels.triton.conv import causal_conv
from stateline.kernels.triton.dense import add_rms_norm, gated_rms_norm, linear, logits, silu_gate
from stateline.kernels.triton.locate import locate
from stateline.kernels.triton.mamba2 import mamba2_scan
from stateline.kernels.triton.sampling import sample

__all__ = [
    "add_rms_norm",
    "attention",
    "causal_conv",
    "gated_rms_norm",
    "linear",
    "locate",
    "logits",
    "mamba2_scan",
    "rope_and_store",
    "sample",
    "silu_gate",
]
