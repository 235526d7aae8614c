"""The PyTorch forms: the CPU's path, and a reference on any device."""

from stateline.kernels.torch.attention import attention, rope_and_store
from stateline.kernels.torch.conv import causal_conv
from stateline.kernels.torch.dense import add_rms_norm, gated_rms_norm, linear, logits, silu_gate
from stateline.kernels.torch.locate import locate
from stateline.kernels.torch.mamba2 import mamba2_scan
from stateline.kernels.torch.sampling import sample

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
