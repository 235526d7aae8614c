"""Lists the tensors of a safetensors or PyTorch file, without reading their data yet."""

import zipfile
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stateline.errors import ModelLoadError
from stateline.loading.diagnosis import how_to_replace, read_bytes
from stateline.quantization.stored import StoredTensor

_SAFETENSORS_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


def list_tensors(path: Path) -> list[StoredTensor]:
    """List a file's tensors. It stays mapped for as long as one of them lives."""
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
        dtype = _SAFETENSORS_FLOATS.get(header.get_dtype(), header.get_dtype())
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
    return [describe_tensor(str(name), tensor, path) for name, tensor in tensors.items()]


def describe_tensor(name: str, tensor: Tensor, path: Path) -> StoredTensor:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return StoredTensor(name, tuple(tensor.shape), dtype, tensor.detach, path)
