"""The Triton forms: the GPU's path.

Lengths and counts are never specialised on, so that no step compiles anything new.
"""

from stateline.kernels.triton.adapted_gate import adapted_gate
from stateline.kernels.triton.attention import attention, cross_attention, encoder_attention
from stateline.kernels.triton.conv import causal_conv
from stateline.kernels.triton.delta_net import delta_net_scan
from stateline.kernels.triton.dense import activate, add_norm, gated_rms_norm
from stateline.kernels.triton.experts import run_experts
from stateline.kernels.triton.fp8 import quantise, scaled_linear
from stateline.kernels.triton.gemm import linear, linear_add, logits, pack
from stateline.kernels.triton.locate import locate
from stateline.kernels.triton.mamba1 import mamba1_scan
from stateline.kernels.triton.mamba2 import mamba2_scan
from stateline.kernels.triton.pages import copy_pages
from stateline.kernels.triton.rope import rope_and_store
from stateline.kernels.triton.sampling import sample

__all__ = [
    "activate",
    "adapted_gate",
    "add_norm",
    "attention",
    "causal_conv",
    "copy_pages",
    "cross_attention",
    "delta_net_scan",
    "encoder_attention",
    "gated_rms_norm",
    "linear",
    "linear_add",
    "locate",
    "logits",
    "mamba1_scan",
    "mamba2_scan",
    "pack",
    "quantise",
    "rope_and_store",
    "run_experts",
    "sample",
    "scaled_linear",
]
