"""Finds and checks the tensors that together store a quantized matrix. Every reader uses these."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NoReturn
from zlib import crc32

import torch
from torch import Tensor

from stateline.errors import ModelLoadError
from stateline.quantization import codes
from stateline.quantization.packed import NVFP4, PackedMethod
from stateline.quantization.stored import FLOATS, StoredTensor

# Dtypes, as safetensors and torch name them.
E4M3, E8M0 = ("F8_E4M3", "float8_e4m3fn"), ("F8_E8M0", "float8_e8m0fnu")
UINT8, INT8, INT32, INT64 = ("U8", "uint8"), ("I8", "int8"), ("I32", "int32"), ("I64", "int64")

# Activations get dynamic scales or none, and the zero points of floats are all zero. The scales of
# keys and values are left for the loader.
_UNUSED_SUFFIXES = (
    *(f".{of}_scale" for of in ("input", "input_global", "output", "q", "prob")),
    "activation_scale",
    "_zero_point",
)
_REMEDY = "Check quantization_config against the tensors, or download or copy the model again."

Shape = tuple[int, ...]
Reader = Callable[[], Tensor]


class StoredParts:
    """A checkpoint's tensors, in which a reader replaces each matrix's parts by one tensor."""

    def __init__(self, stored: Iterable[StoredTensor], source: str) -> None:
        self.tensors = {tensor.name: tensor for tensor in stored}
        self.source = source

    def joined(self) -> list[StoredTensor]:
        return [each for each in self.tensors.values() if not each.name.endswith(_UNUSED_SUFFIXES)]

    def matrices(self, dtypes: Collection[str], suffix: str = "") -> list[StoredTensor]:
        found = [each for each in self.tensors.values() if each.name.endswith(suffix)]
        return [each for each in found if each.dtype in dtypes and len(each.shape) > 1]

    def take(
        self, name: str, of: StoredTensor, dtypes: Sequence[str], *shapes: Shape
    ) -> StoredTensor:
        """Remove and return a part that the codes `of` need, in one of these dtypes and shapes."""
        part = self.tensors.pop(name, None)
        if not part or part.dtype not in dtypes or part.shape not in shapes:
            found = f"{part.dtype} {list(part.shape)}" if part else "missing"
            dtype = part.dtype if part and part.dtype in dtypes else dtypes[0]
            self.refuse(
                f"{name} is {found}, but {of.name} is {list(of.shape)}, and needs it as {dtype} "
                f"{list(shapes[0])}"
            )
        return part

    def take_scales(
        self, name: str, of: StoredTensor, dtypes: Sequence[str], *shapes: Shape
    ) -> StoredTensor:
        scales = self.take(name, of, dtypes, *shapes)
        self.require_finite(scales)
        return scales

    def require_finite(self, scales: StoredTensor) -> None:
        values = scales.read()
        if scales.is_plain_float:
            is_finite = values.isfinite().all()
        elif scales.dtype in E4M3:  # whose NaN is 0x7F. A negative one is no scale either
            is_finite = values.view(torch.uint8).max() < 0x7F
        else:
            is_finite = values.view(torch.uint8).max() < 0xFF
        if not is_finite:
            self.refuse_values(scales)

    def refuse_values(self, scales: StoredTensor) -> NoReturn:
        raise ModelLoadError(
            f"In {self.source}, {scales.name} has a scale that is NaN, infinite or out of range. "
            "Download or copy the model again. If that changes nothing, quantize it again."
        )

    def refuse(self, problem: str) -> NoReturn:
        raise ModelLoadError(f"In {self.source}, {problem}. {_REMEDY}")

    def join(
        self,
        weight: StoredTensor,
        name: str,
        shape: Shape,
        method: PackedMethod,
        read: Reader,
        **extras: Reader,
    ) -> None:
        """Replace the codes `weight` by the matrix `name`, whose tensors are as packed.py lists."""
        in_file = None if read is weight.read else weight.read
        self.tensors[weight.name] = replace(
            weight, name=name, shape=shape, method=method, read=read, extras=extras, in_file=in_file
        )

    def join_nvfp4(self, weight: StoredTensor, name: str, suffix: str, *, divides: bool) -> None:
        """The global scale is named by `suffix`. One family multiplies by it, and one divides."""
        *stack, rows, width = shape = (*weight.shape[:-1], 2 * weight.shape[-1])
        grid = (*stack, rows, NVFP4.groups(width))
        scales = self.take_scales(f"{name}_scale", weight, E4M3, grid)
        whole = self.take_scales(name + suffix, weight, FLOATS, (), (1,), (*stack,), (*stack, 1))
        factor = whole.read().double().reshape(stack if prod(whole.shape) > 1 else ())
        if divides and not factor.all():
            self.refuse_values(whole)
        row_scales = codes.nvfp4_row_scales(1 / factor if divides else factor)[..., None, None]
        self.join(
            weight,
            name,
            shape,
            NVFP4,
            weight.read,
            scales=lambda: codes.nvfp4_scales(scales.read()),
            row_scales=lambda: row_scales.expand(*stack, rows, 1),
        )

    def take_order(
        self, name: str, of: StoredTensor, shape: Shape, method: PackedMethod
    ) -> tuple[PackedMethod, dict[str, Reader]]:
        """Read a g_idx, each column's group, if there is one. Return the method and its extras."""
        if method.order_hash is None and name not in self.tensors:
            return method, {}
        method, width = replace(method, order_hash=None), shape[-1]
        groups = self.take(name, of, INT32 + INT64, (width,)).read().long()
        in_order = torch.arange(width) // (method.group_size or width)
        if groups.equal(in_order) or (groups == -1).all():  # -1: it was never set
            return method, {}
        if not groups.sort().values.equal(in_order):
            self.refuse(f"{name} doesn't put {method.group_size or width} columns in each group")
        ordered = replace(method, order_hash=crc32(groups.numpy().tobytes()))
        stored = groups.int()
        return ordered, {"positions": lambda: stored.argsort(stable=True).argsort().expand(shape)}
