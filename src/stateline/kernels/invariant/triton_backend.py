"""The batch-invariant backend for a GPU."""

from stateline.kernels.triton import TritonKernels


class InvariantTritonKernels(TritonKernels):
    """The Triton backend, with no sum whose order follows the batch."""

    batch_invariant = True
