"""The batch-invariant backend for a CPU."""

from stateline.kernels.invariant.cpu_recurrences import CpuRecurrences


class InvariantCppKernels(CpuRecurrences):
    """The C++ backend, with no sum whose order follows the batch."""

    batch_invariant = True
