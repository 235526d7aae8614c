"""The batch-invariant backend for a GPU."""

from stateline.kernels.invariant.triton_recurrences import TritonRecurrences


class InvariantTritonKernels(TritonRecurrences):
    """The Triton backend, with no sum whose order follows the batch."""

    batch_invariant = True
    norm_gemv = None
