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

LFS_POINTER = b"version https://git-lfs"
SAFETENSORS_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


class StoredScales(NamedTuple):
    block: int | None  # the columns that share one; None: all
    read: Callable[[], Tensor]  # float32, with a row for each of its tensor's


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]  # may return a view of the mapped file
    scales: StoredScales | None = None

    @property
    def is_plain_float(self) -> bool:
        """8-bit floats don't count: they mean nothing without their scales."""
        return self.dtype in SAFETENSORS_FLOATS.values()

    @property
    def is_fp8(self) -> bool:
        return self.dtype in ("F8_E4M3", "float8_e4m3fn")


def list_tensors(path: Path) -> list[StoredTensor]:
    """The file stays mapped for as long as one of the results lives."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise ModelLoadError(f"Can't read {path}: {error.strerror}.") from error
    if start == LFS_POINTER:
        raise ModelLoadError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        )
    return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)


def _list_safetensors(path: Path) -> list[StoredTensor]:
    try:
        file = safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ModelLoadError(
            f"{path} is truncated or damaged ({error}). Delete it, and download or copy it again."
        ) from error

    def describe(name: str) -> StoredTensor:
        header = file.get_slice(name)
        dtype = SAFETENSORS_FLOATS.get(header.get_dtype(), header.get_dtype())
        return StoredTensor(name, tuple(header.get_shape()), dtype, partial(file.get_tensor, name))

    return [describe(name) for name in file.offset_keys()]


def _list_pickle(path: Path) -> list[StoredTensor]:
    mappable = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 are no archives.
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise ModelLoadError(
            f"{path} is truncated or damaged, or holds Python objects, which are never unpickled. "
            "Download or copy it again, or save the weights as safetensors."
        ) from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ModelLoadError(
            f"{path} is not a flat dictionary of tensors. If it is a training checkpoint, save "
            "the model's state_dict alone."
        )
    return [
        StoredTensor(
            str(name), tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.detach
        )
        for name, tensor in tensors.items()
    ]
