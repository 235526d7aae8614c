"""A weight that is only multiplied by, and so may be quantized, or offloaded to the host."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.kernels import Context, Kernels
from stateline.kernels.interface.experts import QuantizedExperts
from stateline.layers.weight import Index, Weight
from stateline.quantization.quant_method import UNQUANTIZED, QuantMethod, Rows, Tensors

_LOADED_AT_ONCE = 1 << 24  # elements, so that a quantized matrix is never whole in 16 bits


class _Overlay(NamedTuple):
    """The rows of a fused matrix that are in another format. They are zero in its own tensors."""

    method: QuantMethod
    rows: Tensor  # ascending
    tensors: Tensors


class Matrix(Weight):
    """Holds a rank's shard as the `tensors` of a `QuantMethod`, and multiplies through it.

    Its last dimension runs over the inputs, which it calls columns. If fused segments differ in
    format, the commonest quantized one gives the whole output, and the others add their rows to
    it. That costs less than joining the outputs, since the others are usually a few gates.
    """

    def __init__(self, segments: Mapping[str, int], *rest: int, **options: Any) -> None:
        super().__init__(segments, *rest, **options)
        self.quantized: dict[str, QuantMethod] = {}  # by segment, as they are before sharding
        self.method: QuantMethod = UNQUANTIZED
        self.tensors: Tensors = {}
        self.on_host = False
        self.group = Group()  # the ranks that hold the other columns
        self._main: QuantMethod = UNQUANTIZED  # `method` before sharding
        self._overlays: dict[QuantMethod, _Overlay] = {}

    @property
    def data(self) -> Tensor:
        return self.tensors["weight"]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.tensors["weight"] = values

    def set_methods(self, methods: Mapping[str, QuantMethod]) -> None:
        """Choose each segment's format, at any time before `allocate`."""
        self.quantized = {name: of for name, of in methods.items() if of is not UNQUANTIZED}
        rows: Counter[QuantMethod] = Counter()
        for name, method in self.quantized.items():
            rows[method] += self.segments[name]
        self._main = max(rows, key=rows.__getitem__, default=UNQUANTIZED)
        self.method = self._sharded(self._main)

    def keep(self, shard: Shard, dim: int = 0) -> None:
        super().keep(shard, dim)
        self.method = self._sharded(self._main)

    def keep_columns(self, shard: Shard, group: Group) -> None:
        self.keep(shard, dim=len(self.shape) - 1)
        self.group = group

    def data_bytes(self, model_dtype: torch.dtype) -> int:
        """The part of `nbytes` that offload moves to the host."""
        return self.method.declare(self.data_shape, model_dtype)["weight"].nbytes

    def nbytes(self, model_dtype: torch.dtype) -> int:
        specs = [*self.method.declare(self.data_shape, model_dtype).values()]
        for method, rows in self._overlay_rows().items():
            shape = len(rows), self.shape[-1]
            specs += self._sharded(method).declare(shape, model_dtype).values()
        return sum(spec.nbytes for spec in specs)

    def allocate(self, device: torch.device, model_dtype: torch.dtype) -> None:
        home = torch.device("cpu") if self.on_host else device
        if not self.quantized:
            super().allocate(home, model_dtype)
            return

        def zeros(method: QuantMethod, shape: tuple[int, ...], home: torch.device) -> Tensors:
            return {
                name: torch.zeros(size, dtype=dtype, device=home if name == "weight" else device)
                for name, (size, dtype) in method.declare(shape, model_dtype).items()
            }

        self._device = device
        self._arranged = torch.arange(self.shape[0])  # where `arrange` puts each row
        if self.arrange:
            self._arranged = self.arrange(self._arranged).argsort()
        self.tensors = zeros(self.method, self.data_shape, home)
        for method, rows in self._overlay_rows().items():
            sharded, outputs = self._sharded(method), self._arranged[rows].sort().values
            tensors = zeros(sharded, (len(rows), self.shape[-1]), device)
            self._overlays[method] = _Overlay(sharded, outputs.to(device), tensors)

    def load(self, name: str, first_row: int, method: QuantMethod, stored: Tensors) -> None:
        """Plain rows are quantized if need be. Ranks that share rows call this together."""
        if not self.quantized:
            super().load(name, first_row, method, stored)
            return
        overlay = self._overlays.get(self.quantized.get(name, UNQUANTIZED))
        own, tensors = (overlay.method, overlay.tensors) if overlay else (self.method, self.tensors)
        for source, target in self._row_pieces(first_row, stored):
            loaded = method.shard_tensors(source, self._columns)
            if method is UNQUANTIZED:
                loaded = own.quantize(loaded["weight"].to(self._device), self.group)
            rows: Rows = target
            if overlay:
                rows = (torch.searchsorted(overlay.rows.cpu(), self._arranged[target]),)
            elif self.arrange:
                rows = (self._arranged[target],)
            own.load(tensors, rows, loaded)

    def finish_loading(self) -> None:
        if not self.quantized:  # quantized rows are loaded straight into their places
            super().finish_loading()

    def pack(self, kernels: Kernels) -> None:
        """Lay a plain matrix out for `kernels.linear`. Nothing else can read it afterwards."""
        if self.method is UNQUANTIZED and not self.on_host:
            self.data = kernels.pack(self.data)

    def linear(self, x: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        y = self.method.apply(self.tensors, x, bias, context)
        for method, rows, tensors in self._overlays.values():
            y.index_add_(1, rows, method.apply(tensors, x, None, context))
        return y

    @property
    def _columns(self) -> range:
        if self.shard_dim < len(self.shape) - 1:
            return range(self.shape[-1])
        (columns,) = self.shard.ranges
        return columns

    def _sharded(self, method: QuantMethod) -> QuantMethod:
        return method.shard(self._columns, self.whole_shape[-1]) if self.quantized else method

    def _overlay_rows(self) -> dict[QuantMethod, list[int]]:
        """For each format but the main one, the rows that it holds here, before `arrange`."""
        held: dict[QuantMethod, list[int]] = defaultdict(list)
        for name, first_row, count in self.stored_rows() if self.quantized else ():
            if (method := self.quantized.get(name, UNQUANTIZED)) != self._main:
                for _, (rows, *_) in self.pieces(first_row, count):
                    assert isinstance(rows, slice)
                    held[method] += range(rows.start, rows.stop)
        return held

    def _row_pieces(self, first_row: int, stored: Tensors) -> Iterator[tuple[Tensors, Index]]:
        """Yield this rank's rows of `stored` a few at a time, each with its place in `tensors`."""
        count, at_once = len(stored["weight"]), _LOADED_AT_ONCE // prod(self.whole_shape[1:]) or 1
        for done in range(0, count, at_once):
            for source, target in self.pieces(first_row + done, min(at_once, count - done)):
                rows = source[: len(self.shape) - 1]
                piece = {name: tensor[done:][:at_once][rows] for name, tensor in stored.items()}
                yield piece, target[: len(self.data_shape) - 1]


class ExpertMatrices(Matrix):
    """Every expert's matrix, as [expert, output, input], whether stored so or one by one."""

    def __init__(self, count: int, segments: Mapping[str, int], *rest: int, **options: Any) -> None:
        super().__init__(segments, *rest, **options)
        self.count = count

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.count, prod(self.shape[:-1]) // self.count, self.shape[-1]

    def set_methods(self, methods: Mapping[str, QuantMethod]) -> None:
        """One grouped GEMM reads them all, so experts that differ in format are dequantized."""
        super().set_methods(methods if len(set(methods.values())) == 1 else {})

    def pieces(self, first_row: int, rows: int) -> Iterator[tuple[Index, Index]]:
        for source, target in super().pieces(first_row, rows):
            if len(self.shape) == 2:  # stored one by one, so a piece lies within an expert
                own, *columns = target
                assert isinstance(own, slice)
                expert, first = divmod(own.start, self.data_shape[1])
                target = expert, slice(first, first + own.stop - own.start), *columns
            yield source, target

    def for_kernels(self, context: Context) -> Tensor | QuantizedExperts:
        return self.method.as_experts(self.tensors, self.data_shape, context)


class HeadMatrix(Matrix):
    """An output head that isn't tied to the embedding."""

    def set_methods(self, methods: Mapping[str, QuantMethod]) -> None:
        super().set_methods({name: of for name, of in methods.items() if of.supports_head})

    def logits(self, x: Tensor, context: Context) -> Tensor:
        return self.method.apply_head(self.tensors, x, context)


def matrices_of(module: nn.Module) -> list[Matrix]:
    return [child for child in module.modules() if isinstance(child, Matrix)]
