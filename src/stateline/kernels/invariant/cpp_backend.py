"""The batch-invariant backend for a CPU."""

from stateline.kernels.cpp import CppKernels


class InvariantCppKernels(CppKernels):
    """The C++ backend, with no sum whose order follows the batch."""

    batch_invariant = True
