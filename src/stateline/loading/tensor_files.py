"""Lists the tensors of a safetensors or PyTorch file, without reading their data yet."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stateline.errors import ModelLoadError
from stateline.loading.diagnosis import how_to_replace, read_bytes

SAFETENSORS_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StoredScales(NamedTuple):
    block: int | None  # the columns that share one; None: all
    read: Callable[[], Tensor]  # float32, with a row for each of its tensor's


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]  # may return a view of the mapped file
    path: Path
    scales: StoredScales | None = None
    in_index: bool = True  # False: a shard holds it, but the index leaves it out

    @property
    def is_plain_float(self) -> bool:
        """8-bit floats don't count: they mean nothing without their scales."""
        return self.dtype in SAFETENSORS_FLOATS.values()

    @property
    def is_fp8(self) -> bool:
        return self.dtype in ("F8_E4M3", "float8_e4m3fn")

    def equals(self, other: "StoredTensor", index: tuple[slice, ...] = ()) -> bool:
        """Compare the values at `index`. Floats of different widths may be equal."""
        if self.shape != other.shape:
            return False
        ours, theirs = self.read()[index], other.read()[index]
        if ours.dtype == theirs.dtype:
            return torch.equal(bits(ours), bits(theirs))
        return self.is_plain_float and other.is_plain_float and torch.equal(ours, theirs)


def bits(tensor: Tensor) -> Tensor:
    """View values as integers, which every operation takes, and among which NaN equals NaN."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def list_tensors(path: Path) -> list[StoredTensor]:
    """The file stays mapped for as long as one of the results lives."""
    read_bytes(path, size=64)  # refuses a Git LFS pointer or a broken link
    return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)


def _list_safetensors(path: Path) -> list[StoredTensor]:
    try:
        file = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ModelLoadError(
            f"{path} is truncated or damaged ({error}). {how_to_replace(path)}"
        ) from error

    def describe(name: str) -> StoredTensor:
        header = file.get_slice(name)
        dtype = SAFETENSORS_FLOATS.get(header.get_dtype(), header.get_dtype())
        shape = tuple(header.get_shape())
        return StoredTensor(name, shape, dtype, partial(file.get_tensor, name), path)

    return [describe(name) for name in file.offset_keys()]


def _list_pickle(path: Path) -> list[StoredTensor]:
    mappable = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 are no archives.
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise ModelLoadError(
            f"{path} is truncated or damaged, or holds Python objects, which are never unpickled. "
            f"{how_to_replace(path)} Or save the weights as safetensors."
        ) from error
    if isinstance(tensors, dict):  # Transformer Engine adds these, which need not be tensors.
        tensors = {k: v for k, v in tensors.items() if not str(k).endswith("._extra_state")}
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ModelLoadError(
            f"{path} is not a flat dictionary of tensors. If it is a training checkpoint, save "
            "the model's state_dict alone."
        )
    return [
        StoredTensor(str(name), tuple(tensor.shape), _dtype_name(tensor), tensor.detach, path)
        for name, tensor in tensors.items()
    ]


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
