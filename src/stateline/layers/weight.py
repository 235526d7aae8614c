"""A parameter, declared by the names under which checkpoints store it."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from math import prod

import torch
from torch import Tensor, nn

from stateline.distributed import Shard
from stateline.kernels import Kernels
from stateline.quantization.quant_method import QuantMethod, Tensors

Filler = Callable[[Tensor, torch.Generator], Tensor]
Index = tuple[int | slice, ...]


def uniform(low: float, high: float) -> Filler:
    return lambda tensor, generator: tensor.uniform_(low, high, generator=generator)


class Weight(nn.Module):
    """One or more stored tensors, stacked along their first dimension.

    `segments` maps each stored name to its number of rows, and `rest` is the shape of a row.
    `arrange` turns the stack, once it is loaded, into the order that the kernels want.
    Nothing is allocated until the loader calls `allocate`, so a model can be sized from its config.

    A rank may hold only a `shard` of the stack, along `shard_dim`. `segments` and `whole_shape`
    still describe what is stored, but `shape`, `data` and `arrange` are of that shard.
    """

    data: Tensor
    joined_name: str | None = None  # under which all the segments may be stored as one tensor

    def __init__(
        self,
        segments: Mapping[str, int],
        *rest: int,
        dtype: torch.dtype | None = None,
        dummy: Filler | None = None,
        arrange: Callable[[Tensor], Tensor] | None = None,
        optional: bool = False,
        is_buffer: bool = False,
    ) -> None:
        super().__init__()
        self.segments = dict(segments)
        self.shape = self.whole_shape = (sum(segments.values()), *rest)
        self.shard, self.shard_dim = Shard.all(self.shape[0]), 0
        self.dtype = dtype  # None: the model's
        self.arrange = arrange
        self.optional = optional  # zero if the checkpoint lacks it
        self.is_buffer = is_buffer or optional  # not a parameter, so a trainer may never send it
        self._unarranged: Tensor | None = None  # kept if an update may replace only a part
        bound = (3 / prod(rest)) ** 0.5  # a GEMM with such a matrix keeps its input's scale
        self.dummy = dummy or uniform(-bound, bound)

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.shape

    def keep(self, shard: Shard, dim: int = 0) -> None:
        """Hold only `shard` of dimension `dim`."""
        whole = self.whole_shape
        assert shard.whole == whole[dim]
        self.shard, self.shard_dim = shard, dim
        self.shape = (*whole[:dim], len(shard), *whole[dim + 1 :])

    def drop(self) -> None:
        """Hold no row: another stage of the pipeline does."""
        self.keep(Shard(self.whole_shape[0], ()))

    def stored_rows(self) -> Iterator[tuple[str, int, int]]:
        """Yield each segment's name, its first row in the whole stack, and its number of rows."""
        first_rows = accumulate(self.segments.values(), initial=0)
        return zip(self.segments, first_rows, self.segments.values(), strict=False)

    def stored_shape(self, name: str) -> tuple[int, ...]:
        return self.segments[name], *self.whole_shape[1:]

    def pieces(self, first_row: int, rows: int) -> Iterator[tuple[Index, Index]]:
        """Yield each held piece of these rows: an index into them, and one into `data`."""
        if self.shard_dim == 0:
            for source, target in self.shard.within(first_row, rows):
                yield (source,), (target,)
            return
        own_rows, between = slice(first_row, first_row + rows), [slice(None)] * (self.shard_dim - 1)
        for source, target in self.shard.within(0, self.shard.whole):
            yield (slice(None), *between, source), (own_rows, *between, target)

    def multipliers(self, first_row: int, rows: int) -> Tensor | None:
        """What the model multiplies each of these stored rows by, if by anything."""
        return None

    def nbytes(self, model_dtype: torch.dtype) -> int:
        return prod(self.shape) * (self.dtype or model_dtype).itemsize

    def allocate(self, device: torch.device, model_dtype: torch.dtype) -> None:
        create = torch.zeros if self.optional or self.shard.padding else torch.empty
        self.data = create(self.data_shape, dtype=self.dtype or model_dtype, device=device)

    def load(self, name: str, first_row: int, method: QuantMethod, stored: Tensors) -> None:
        """Copy this rank's pieces of some rows of the segment `name`, which `method` stores."""
        values = method.dequantize(stored, self.data.dtype)
        for source, target in self.pieces(first_row, len(values)):
            self.data[target].copy_(values[source])

    def finish_loading(self) -> None:
        if self.arrange:
            self._unarranged = self.data.clone() if len(self.segments) > 1 else None
            self.data = self.arrange(self.data).contiguous()

    def held_tensors(self) -> list[Tensor]:
        return [self.data]

    def can_update(self, name: str, method: QuantMethod) -> bool:
        """Whether a tensor in this format can replace the loaded segment `name`."""
        return True

    def begin_update(self, kernels: Kernels) -> None:
        """Let `load` be called again, for any segments. No kernel may run until `end_update`."""
        if self.arrange:
            self._in_use, kept = self.data, self._unarranged
            self.data = self.data.new_zeros(self.data_shape) if kept is None else kept

    def end_update(self, kernels: Kernels) -> None:
        """Put the new values at the addresses that CUDA graphs know."""
        if self.arrange:
            self.data = self._in_use.copy_(self.arrange(self.data))


class KVScales:
    """The `k_scale` and `v_scale` that a checkpoint may store under `name`, for FP8 KV."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.fixed: Tensor | None = None  # the two, with 0 for one that is missing


def weights_of(module: nn.Module) -> list[Weight]:
    """List every weight under `module`, and a shared one once."""
    return [child for child in module.modules() if isinstance(child, Weight)]
