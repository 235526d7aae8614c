"""The recurrent layers' part of the GPU's batch-invariant backend."""

from stateline.kernels.invariant import triton_delta_net, triton_mamba1, triton_mamba2
from stateline.kernels.triton import TritonKernels


class TritonRecurrences(TritonKernels):
    """The convolution stays as it is: it adds its taps in one order for every kind of span."""

    mamba1_scan = staticmethod(triton_mamba1.mamba1_scan)
    mamba2_scan = staticmethod(triton_mamba2.mamba2_scan)
    delta_net_scan = staticmethod(triton_delta_net.delta_net_scan)
