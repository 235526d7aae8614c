"""The PyTorch forms: the CPU's path, and a reference on any device."""

from stateline.kernels.torch.attention import attention, cross_attention, encoder_attention
from stateline.kernels.torch.conv import causal_conv
from stateline.kernels.torch.delta_net import delta_net_scan
from stateline.kernels.torch.dense import activate, adapted_gate, add_norm, gated_rms_norm
from stateline.kernels.torch.experts import run_experts
from stateline.kernels.torch.fp8 import quantise, scaled_linear
from stateline.kernels.torch.gemm import linear, linear_add, logits, pack
from stateline.kernels.torch.locate import locate
from stateline.kernels.torch.mamba1 import mamba1_scan
from stateline.kernels.torch.mamba2 import mamba2_scan
from stateline.kernels.torch.pages import copy_pages
from stateline.kernels.torch.rope import rope_and_store
from stateline.kernels.torch.sampling import sample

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
