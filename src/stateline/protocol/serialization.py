"""Plain data as MessagePack, for another process. It is decoded by type, so it can run no code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stateline.errors import InvalidArgumentError


def pack(message: object) -> bytes:
    try:
        return _encoder.encode(message)
    except (OverflowError, UnicodeEncodeError):
        raise InvalidArgumentError(
            "Integers such as seed and max_tokens must fit in 64 bits, and text must be "
            "valid Unicode."
        ) from None


def unpacker(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_restore).decode


def _simplify(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    raise InvalidArgumentError(
        f"{value!r} can't be sent to another process. Use the values that JSON has."
    )


def _restore(kind: type, simple: Any) -> object:
    if kind is Path:
        return Path(simple)
    dtype, shape, data = simple
    return np.frombuffer(data, dtype).reshape(shape).copy()  # torch wants it writable


_encoder = msgspec.msgpack.Encoder(enc_hook=_simplify)
