"""Plain data as MessagePack, for another process. It is decoded by type, so it can run no code."""

import sys
from collections.abc import Callable, ItemsView, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from stateline.errors import InvalidArgumentError

if TYPE_CHECKING:
    from torch import Tensor  # the server's frontend has no torch

_TENSOR = 1  # its extension type
_MOST_TENSOR_BYTES = 2**32 - 2**10


def pack(message: object) -> bytes:
    try:
        return _encoder.encode(message)
    except (OverflowError, UnicodeEncodeError):
        raise InvalidArgumentError(
            "Integers such as seed and max_tokens must fit in 64 bits, and text must be "
            "valid Unicode."
        ) from None


def unpacker(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_restore, ext_hook=_unpack_tensor).decode


def _simplify(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _pack_tensor(value)
    if isinstance(value, Iterator | ItemsView):  # each is packed at once: they may share a buffer
        return [msgspec.Raw(pack(item)) for item in value]
    raise InvalidArgumentError(
        f"{value!r} can't be sent to another process. Use the values that JSON has."
    )


def _pack_tensor(tensor: "Tensor") -> msgspec.msgpack.Ext:
    import torch

    if tensor.nbytes > _MOST_TENSOR_BYTES or tensor.is_meta:
        raise InvalidArgumentError("A tensor for another process must hold values, under 4 GiB.")
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    dtype = str(tensor.dtype).removeprefix("torch.")
    return msgspec.msgpack.Ext(_TENSOR, msgspec.msgpack.encode((dtype, list(tensor.shape), data)))


def _unpack_tensor(code: int, packed: memoryview) -> "Tensor":
    import torch

    dtype, shape, data = msgspec.msgpack.decode(packed, type=tuple[str, list[int], memoryview])
    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor.view(-1).view(torch.uint8).numpy().data[:] = data
    return tensor


def _restore(kind: type, simple: Any) -> object:
    if kind is Path:
        return Path(simple)
    dtype, shape, data = simple
    return np.frombuffer(data, dtype).reshape(shape).copy()  # torch wants it writable


_encoder = msgspec.msgpack.Encoder(enc_hook=_simplify)
