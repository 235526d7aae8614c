"""The kinds of memory that layers declare: KV, windowed KV, cross-attention KV, recurrent state.

Every feature of the engine is written against these, and so works for every model.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# "scale" is the dtype of a state's row scales. A state without scales leaves it out.
# "kv" and "kv_scale" are those of quantized keys and values. KV in the model's dtype has neither.
Precision = Literal["model", "state", "scale", "kv", "kv_scale", "float32", "int32"]


@dataclass(frozen=True, eq=False)
class KVSpec:
    """One attention layer's keys and values, which grow with the sequence."""

    heads: int
    head_size: int
    value_size: int | None = None  # if it isn't the keys' `head_size`
    quantizable = True


@dataclass(frozen=True, eq=False)
class WindowSpec:
    """One attention layer's keys and values, which grow until they fill a sliding window."""

    heads: int
    head_size: int
    window: int  # the keys that a token sees, its own included
    quantizable = True


@dataclass(frozen=True, eq=False)
class CrossSpec:
    """One cross-attention layer's keys and values, which are written once."""

    heads: int
    head_size: int
    quantizable: bool = True  # false keeps the model's dtype, whatever `kv_cache_dtype` is


@dataclass(frozen=True, eq=False)
class TileSpec:
    """`count` equal tiles of a recurrent state. A tile, such as one head's, lies in one page."""

    count: int
    shape: tuple[int, ...]
    precision: Precision
    rows_per_draft: int = 0  # added to the first dimension, so that drafts can be rolled back
    allows_int8: bool = False  # of a state: whether its layer supports that dtype

    def shape_with(self, drafts: int) -> tuple[int, ...]:
        return self.shape[0] + drafts * self.rows_per_draft, *self.shape[1:]

    @cached_property
    def scales(self) -> "TileSpec":
        """One tile that holds a scale for each row of each of these tiles."""
        return TileSpec(1, (self.count, self.shape[0]), "scale")


def head_sizes(spec: KVSpec | WindowSpec | CrossSpec) -> tuple[int, int]:
    """The channels of a head's key, and of its value."""
    value_size = spec.value_size if isinstance(spec, KVSpec) else None
    return spec.head_size, value_size or spec.head_size


MemorySpec = KVSpec | WindowSpec | CrossSpec | TileSpec

# A stored state lags its sequence by a few tokens, which wait in a ring (see kernels/step.py).
# This is the position that it has reached: the target model's, then a draft model's.
# The layout adds it to every state, so that a snapshot's pages hold all that resumes it.
FOLDED = TileSpec(2, (1,), "int32")
