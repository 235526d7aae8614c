"""A weight that is only multiplied by, and so may be quantized, or offloaded to the host."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stateline.distributed import Group, Shard
from stateline.errors import InvalidArgumentError
from stateline.kernels import Context, Kernels
from stateline.kernels.interface.experts import QuantizedExperts
from stateline.kernels.torch.experts import multiply_by_expert
from stateline.layers.weight import Index, Weight
from stateline.quantization.quant_method import (
    UNQUANTIZED,
    CutGroupError,
    QuantMethod,
    Rows,
    Tensors,
)

_LOADED_AT_ONCE = 1 << 24  # elements, so that a quantized matrix is never whole in 16 bits
_FEW_ROWS = 0.02  # the share of a fused matrix that may be held twice, to save joining its outputs


class _Part(NamedTuple):
    """The rows of a fused matrix that are in one format."""

    method: QuantMethod
    rows: Tensor  # ascending
    tensors: Tensors


class Matrix(Weight):
    """Holds a rank's shard as the `tensors` of a `QuantMethod`, and multiplies through it.

    Its last dimension runs over the inputs, which it calls columns. If fused segments differ in
    format, `tensors` are the commonest quantized one's, and each format has a GEMM of its own.
    Usually the others are a few gates. Then `tensors` keep zeros in those rows, and the others'
    outputs are added to theirs, which costs less than joining them.
    """

    _uncut_split = "pipeline_parallel_size"  # the argument that splits a model but cuts no row

    def __init__(self, segments: Mapping[str, int], *rest: int, **options: Any) -> None:
        super().__init__(segments, *rest, **options)
        self.quantized: dict[str, QuantMethod] = {}  # by segment, as they are before sharding
        self.method: QuantMethod = UNQUANTIZED
        self.tensors: Tensors = {}
        self.on_host = False
        self.pinned: Tensor | None = None  # its values, once it is offloaded and `data` is a slot
        self.group = Group()  # the ranks that hold the other columns
        self._main: QuantMethod = UNQUANTIZED  # `method` before sharding
        self._is_joined = False  # whether `tensors` hold only their own format's rows
        self._parts: dict[QuantMethod, _Part] = {}  # without the main one, if it has every row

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
        self._shard_methods()

    def keep(self, shard: Shard, dim: int = 0) -> None:
        super().keep(shard, dim)
        self._shard_methods()

    def keep_columns(self, shard: Shard, group: Group) -> None:
        self.keep(shard, dim=len(self.shape) - 1)
        self.group = group

    def data_bytes(self, model_dtype: torch.dtype) -> int:
        """The part of `nbytes` that offload moves to the host."""
        shape = self._shape_with(self._rows_by_method().get(self._main))
        return self.method.declare(shape, model_dtype)["weight"].nbytes

    def nbytes(self, model_dtype: torch.dtype) -> int:
        return sum(
            spec.nbytes
            for method, rows in {self._main: None, **self._rows_by_method()}.items()
            for spec in self._sharded(method).declare(self._shape_with(rows), model_dtype).values()
        )

    def allocate(self, device: torch.device, model_dtype: torch.dtype) -> None:
        home = torch.device("cpu") if self.on_host else device
        if not self.quantized:
            super().allocate(home, model_dtype)
            return

        def zeros(method: QuantMethod, rows: list[int] | None) -> Tensors:
            specs = self._sharded(method).declare(self._shape_with(rows), model_dtype)
            homes = {"weight": home} if method == self._main else {}
            return {
                name: torch.zeros(shape, dtype=dtype, device=homes.get(name, device))
                for name, (shape, dtype) in specs.items()
            }

        self._device = device
        rows_by_method = self._rows_by_method()
        self.tensors = zeros(self._main, rows_by_method.get(self._main))
        self._is_joined = self._main in rows_by_method
        for method, rows in rows_by_method.items():
            tensors = self.tensors if method == self._main else zeros(method, rows)
            outputs = self._arranged[rows].sort().values.to(device)
            self._parts[method] = _Part(self._sharded(method), outputs, tensors)

    def load(self, name: str, first_row: int, method: QuantMethod, stored: Tensors) -> None:
        """Plain rows are quantized if need be. Ranks that share rows call this together."""
        if not self.quantized:
            super().load(name, first_row, method, stored)
            return
        wanted = self.quantized.get(name, UNQUANTIZED)
        if wanted is UNQUANTIZED and method is not UNQUANTIZED:
            method, stored = wanted, {"weight": method.dequantize(stored, torch.float32)}
        part = self._parts.get(wanted)
        own, tensors = (part.method, part.tensors) if part else (self.method, self.tensors)
        for source, target in self._row_pieces(first_row, stored):
            if method is UNQUANTIZED:
                plain = method.shard_tensors(source, self._columns)["weight"]
                loaded = own.quantize(plain.to(self._device), self.group)
            else:
                converted = source if method == wanted else wanted.convert(source, method)
                loaded = wanted.shard_tensors(converted, self._columns)
            rows: Rows = target
            if part:
                rows = *target[:-1], torch.searchsorted(part.rows.cpu(), self._arranged[target[-1]])
            elif self.arrange:
                rows = (self._arranged[target],)
            own.load(tensors, rows, loaded)

    def finish_loading(self) -> None:
        if self.arrange and not self.quantized:  # quantized rows load straight into their places
            self.data = self.arrange(self.data).contiguous()

    def pack(self, kernels: Kernels) -> None:
        """Lay a plain matrix out for `kernels.linear`. Nothing else can read it afterwards."""
        if self.method is UNQUANTIZED and not self.on_host:
            self.data = kernels.pack(self.data)

    def repack(self, kernels: Kernels) -> None:
        """Let each quantized format reorder its loaded tensors. Call it once."""
        for method, tensors in self._formats():
            method.repack(tensors, kernels)

    def held_tensors(self) -> list[Tensor]:
        return [tensor for _, tensors in self._formats() for tensor in tensors.values()]

    def can_update(self, name: str, method: QuantMethod) -> bool:
        wanted = self.quantized.get(name, UNQUANTIZED)
        if method is UNQUANTIZED:
            return wanted.can_requantize
        return wanted in (UNQUANTIZED, method)

    def begin_update(self, kernels: Kernels) -> None:
        """Undo offload, packing and `arrange`, so that the rows lie as `load` expects."""
        self._is_packed = self.data.is_mkldnn  # then it gets a new address, but a CPU has no graphs
        if self._is_packed:
            self.data = self.data.to_dense()
        elif self.pinned is not None:
            self._in_use, self.data = self.data, self.pinned
        for method, tensors in self._formats():
            method.undo_repack(tensors, kernels)
        if self.arrange and not self.quantized:
            self.data.copy_(self.data[self._arranged])

    def end_update(self, kernels: Kernels) -> None:
        if self.arrange and not self.quantized:
            self.data.copy_(self.arrange(self.data))
        self.repack(kernels)
        if self._is_packed:
            self.pack(kernels)
        elif self.pinned is not None:
            self.data = self._in_use

    def linear(self, x: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        if self._is_joined:
            y = x.new_empty(len(x), self.shape[0])
            for method, rows, tensors in self._parts.values():
                y.index_copy_(1, rows, method.apply(tensors, x, None, context))
            return y if bias is None else y.add_(bias)
        y = self.method.apply(self.tensors, x, bias, context)
        for method, rows, tensors in self._parts.values():
            method.apply_into(tensors, x, y, rows, context)
        return y

    @cached_property
    def _arranged(self) -> Tensor:
        """Where `arrange` puts each row."""
        rows = torch.arange(self.data_shape[-2])
        return self.arrange(rows).argsort() if self.arrange else rows

    @property
    def _columns(self) -> range:
        if self.shard_dim < len(self.shape) - 1:
            return range(self.shape[-1])
        (columns,) = self.shard.ranges
        return columns

    def _formats(self) -> list[tuple[QuantMethod, Tensors]]:
        """List each format that has rows here, with its tensors."""
        others = [(it.method, it.tensors) for of, it in self._parts.items() if of != self._main]
        every = [(self.method, self.tensors), *others]
        return [(method, tensors) for method, tensors in every if tensors["weight"].numel()]

    def _sharded(self, method: QuantMethod) -> QuantMethod:
        return method.shard(self._columns, self.whole_shape[-1]) if self.quantized else method

    def _shard_methods(self) -> None:
        for method, name in {of: name for name, of in reversed(self.quantized.items())}.items():
            try:
                self._sharded(method)
            except CutGroupError as error:
                raise InvalidArgumentError(
                    f"{name} can't be split in {self.whole_shape[-1] // self.shape[-1]}: {error}. "
                    f"Lower tensor_parallel_size; {self._uncut_split} has no such limit."
                ) from error
        self.method = self._sharded(self._main)

    def _rows_by_method(self) -> dict[QuantMethod, list[int]]:
        """The rows here, before `arrange`, of each format that doesn't hold every row."""
        if len({self.quantized.get(name) for name in self.segments}) == 1:
            return {}
        held: dict[QuantMethod, set[int]] = defaultdict(set)
        for name, first_row, count in self.stored_rows():
            for _, target in self.pieces(first_row, count):
                rows = target[len(self.data_shape) - 2]
                assert isinstance(rows, slice)
                held[self.quantized.get(name, UNQUANTIZED)].update(range(rows.start, rows.stop))
        if len(held.get(self._main, ())) >= (1 - _FEW_ROWS) * self.data_shape[-2]:
            held.pop(self._main, None)
        return {method: sorted(rows) for method, rows in held.items()}

    def _shape_with(self, rows: list[int] | None) -> tuple[int, ...]:
        *stack, every_row, width = self.data_shape
        return *stack, every_row if rows is None else len(rows), width

    def _row_pieces(self, first_row: int, stored: Tensors) -> Iterator[tuple[Tensors, Index]]:
        """Yield this rank's rows of `stored` a few at a time, each with its place in `tensors`."""
        count, at_once = len(stored["weight"]), _LOADED_AT_ONCE // prod(self.whole_shape[1:]) or 1
        for done in range(0, count, at_once):
            for source, target in self.pieces(first_row + done, min(at_once, count - done)):
                rows = source[: len(self.shape) - 1]
                piece = {name: tensor[done:][:at_once][rows] for name, tensor in stored.items()}
                yield piece, target[: len(self.data_shape) - 1]


class ExpertMatrices(Matrix):
    """The `held` experts' matrices, as [expert, output, input], whether stored so or singly."""

    _uncut_split = "enable_expert_parallel or pipeline_parallel_size"

    def __init__(self, count: int, segments: Mapping[str, int], *rest: int, **options: Any) -> None:
        super().__init__(segments, *rest, **options)
        self.count = count
        self.held = range(count)
        self.dequantized: list[str] = []  # the segments that can't stay in their stored format
        self._stored_methods: Mapping[str, QuantMethod] = {}

    @property
    def data_shape(self) -> tuple[int, ...]:
        return len(self.held), prod(self.shape[:-1]) // len(self.held), self.shape[-1]

    def keep_experts(self, experts: Shard) -> None:
        """Hold only these experts, each of them whole."""
        (self.held,) = experts.ranges
        self.keep(experts * (self.whole_shape[0] // self.count))

    def set_methods(self, methods: Mapping[str, QuantMethod]) -> None:
        """One grouped GEMM reads a projection of every expert, so those need one method."""
        names, merged = list(methods), dict(methods)
        projections = max(len(names) // self.count, 1)
        for own in (names[index::projections] for index in range(projections)):
            stored = [methods[name] for name in own]
            merged |= dict.fromkeys(own, stored[0].merged(stored) or UNQUANTIZED)
        plain = [name for name in names if merged[name] is UNQUANTIZED]
        self.dequantized = [name for name in plain if methods[name] is not UNQUANTIZED]
        self._stored_methods = methods
        super().set_methods(merged)

    def can_update(self, name: str, method: QuantMethod) -> bool:
        return method == self._stored_methods.get(name) or super().can_update(name, method)

    def pieces(self, first_row: int, rows: int) -> Iterator[tuple[Index, Index]]:
        for source, target in super().pieces(first_row, rows):
            if len(self.shape) == 2:  # stored one by one, so a piece lies within an expert
                own, *columns = target
                assert isinstance(own, slice)
                expert, first = divmod(own.start, self.data_shape[1])
                target = expert, slice(first, first + own.stop - own.start), *columns
            yield source, target

    def for_kernels(self, context: Context) -> Tensor | QuantizedExperts:
        if not self._parts:
            return self.method.as_experts(self.tensors, self.data_shape, context)
        # The gates differ in format from the projections that they gate, so each has a GEMM.
        count, rows, width = self.data_shape
        halves = [
            method.as_experts(tensors, (count, rows // 2, width), context)
            for method, _, tensors in self._parts.values()
        ]

        def linear(x: Tensor, expert: int) -> Tensor:
            gemm = context.kernels.linear
            return torch.cat([multiply_by_expert(x, half, expert, gemm) for half in halves], 1)

        def grouped_gemm(x: Tensor, gemm: Any) -> Tensor:
            bare = gemm._replace(activation=None, gated=False)
            gate, up = (bare.multiply(x, half) for half in halves)
            return context.kernels.activate(gate, gemm.activation, up)

        return QuantizedExperts(self.data_shape, linear, grouped_gemm)


class HeadMatrix(Matrix):
    """An output head that isn't tied to the embedding."""

    def logits(self, x: Tensor, context: Context) -> Tensor:
        return self.method.apply_head(self.tensors, x, context)


def matrices_of(module: nn.Module) -> list[Matrix]:
    return [child for child in module.modules() if isinstance(child, Matrix)]
