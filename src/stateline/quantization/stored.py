"""A checkpoint's tensor, plain or quantized, whose data has not been read yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from stateline.quantization.quant_method import UNQUANTIZED, QuantMethod, Tensors

FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class StoredTensor:
    """If it is quantized, `read` gives the method's "weight", and `extras` its other tensors.

    Each of those has a row for each of the matrix's, so that shards and stacks of experts are cut
    in the same way in every format. A transposed or expanded view will do.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]  # may return a view of the mapped file
    path: Path
    method: QuantMethod = UNQUANTIZED
    extras: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)
    in_file: Callable[[], Tensor] | None = None  # the file's own tensor, if `read` converts it
    in_index: bool = True  # False: a shard holds it, but the index leaves it out

    @property
    def is_plain_float(self) -> bool:
        return self.dtype in FLOATS

    def read_all(self) -> Tensors:
        return {"weight": self.read(), **{name: read() for name, read in self.extras.items()}}

    def equals(self, other: "StoredTensor", index: tuple[int | slice, ...] = ()) -> bool:
        """Compare the values at `index`. A float equals its rounding to another dtype."""
        if (self.shape, self.method) != (other.shape, other.method):
            return False
        for name, read in self.extras.items():
            if not torch.equal(bits(read()[index[:1]]), bits(other.extras[name]()[index[:1]])):
                return False
        ours, theirs = self.read()[index], other.read()[index]
        if ours.dtype == theirs.dtype:
            return torch.equal(bits(ours), bits(theirs))
        return (
            self.is_plain_float
            and other.is_plain_float
            and (
                torch.equal(ours.to(theirs.dtype), theirs)
                or torch.equal(ours, theirs.to(ours.dtype))
            )
        )


def bits(tensor: Tensor) -> Tensor:
    """View values as integers, which every operation takes, and among which NaN equals NaN."""
    return tensor.view(_INTEGERS[tensor.itemsize])
