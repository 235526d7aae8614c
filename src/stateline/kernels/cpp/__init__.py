"""The C++ kernel backend: PyTorch's, with a decode step's commonest operations fused for a CPU.

In PyTorch, one token of a small model is thousands of operations, which take longer to dispatch
than its weights take to read.
"""

from stateline.kernels.cpp import attention as paged
from stateline.kernels.cpp import dense, recurrent
from stateline.kernels.interface.attention import AttentionBackend
from stateline.kernels.torch import TorchKernels


class CppKernels(TorchKernels):
    """Kernels that the system's compiler builds at first use."""

    name = "cpp"
    attention: AttentionBackend = paged.CppAttention()
    rope_and_store = staticmethod(paged.rope_and_store)
    linear = staticmethod(dense.linear)
    linear_add = staticmethod(dense.linear_add)
    logits = staticmethod(dense.logits)
    add_norm = staticmethod(dense.add_norm)
    gated_rms_norm = staticmethod(dense.gated_rms_norm)
    activate = staticmethod(dense.activate)
    causal_conv = staticmethod(recurrent.causal_conv)
    mamba2_scan = staticmethod(recurrent.mamba2_scan)
    delta_net_scan = staticmethod(recurrent.delta_net_scan)
