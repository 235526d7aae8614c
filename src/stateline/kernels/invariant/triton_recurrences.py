"""The recurrent layers' part of the GPU's batch-invariant backend."""

from functools import partial
from typing import Any, NoReturn

from stateline.errors import InvalidArgumentError
from stateline.kernels.triton import TritonKernels


def _refuse(layer: str, *_: Any, **__: Any) -> NoReturn:
    raise InvalidArgumentError(f"batch_invariant can't hold for {layer} with Triton's kernels.")


class TritonRecurrences(TritonKernels):
    mamba1_scan = staticmethod(partial(_refuse, "Mamba-1"))
    mamba2_scan = staticmethod(partial(_refuse, "Mamba-2"))
    delta_net_scan = staticmethod(partial(_refuse, "Gated DeltaNet"))
