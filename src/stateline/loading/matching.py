"""Pairs a checkpoint's tensors with those that a model declares, and names every mismatch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from stateline.errors import ModelLoadError
from stateline.layers.weight import Index, weights_of
from stateline.loading.formats import StoredTensor
from stateline.models import Model

EXAMPLES_SHOWN = 4


def match_tensors(
    model: Model, stored: Iterable[StoredTensor], source: str
) -> dict[str, StoredTensor]:
    """The stored tensor for each declared name, in the order of the files.

    Every rank checks the whole model's names and shapes, but reads only the values that it holds.
    """
    copies: dict[str, list[StoredTensor]] = defaultdict(list)
    for tensor in _unstack(model, stored):
        if not model.ignores(tensor.name):
            copies[model.declared_name(tensor.name)].append(tensor)
    shapes = {
        name: (rows, *weight.whole_shape[1:])
        for weight in (*weights_of(model.decoder), *model.elsewhere)
        for name, rows in weight.segments.items()
        if name in copies or not weight.optional
    }

    _check_dtypes([tensor for name in copies if name in shapes for tensor in copies[name]], source)
    _check_names_and_shapes(shapes, copies, source)
    for weight in weights_of(model.decoder):
        for name, first_row, rows in weight.stored_rows():
            if len(copies.get(name, ())) > 1:
                for index, _ in weight.pieces(first_row, rows):
                    _check_equal(copies[name], index, source)
    return {name: tensors[0] for name, tensors in copies.items()}


def _unstack(model: Model, stored: Iterable[StoredTensor]) -> Iterator[StoredTensor]:
    """Lists a stack of experts as the matrices that it holds."""
    read_stack = lru_cache(maxsize=2)(lambda read: read())  # its parts are copied in turn

    def read_part(stack: Callable[[], Tensor], expert: int, first: int, rows: int) -> Tensor:
        return read_stack(stack)[expert, first : first + rows]

    for tensor in stored:
        suffix = next(filter(tensor.name.endswith, model.stacked), "")
        parts = model.stacked.get(suffix)
        if not parts or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
            yield tensor
            continue
        count, rows, width = tensor.shape[0], tensor.shape[1] // len(parts), tensor.shape[2]
        for expert in range(count):
            for index, part in enumerate(parts):
                name = tensor.name.removesuffix(suffix) + part.format(expert)
                place = {"expert": expert, "first": index * rows, "rows": rows}
                read, scales = partial(read_part, tensor.read, **place), tensor.scales
                if scales:
                    scales = scales._replace(read=partial(read_part, scales.read, **place))
                yield StoredTensor(name, (rows, width), tensor.dtype, read, scales)


def _check_dtypes(tensors: list[StoredTensor], source: str) -> None:
    wrong = [f"{t.name} is {t.dtype}" for t in tensors if not (t.is_plain_float or t.scales)]
    if wrong:
        raise ModelLoadError(
            f"{source} has weights that are not 16-, 32- or 64-bit floats: {_some(wrong)}. "
            "Use a checkpoint that is not quantised, or one in FP8 (E4M3) with a scale for each "
            "such tensor, and a quantization_config."
        )


def _check_names_and_shapes(
    shapes: dict[str, tuple[int, ...]], copies: dict[str, list[StoredTensor]], source: str
) -> None:
    problems = {
        "missing": [name for name in shapes if name not in copies],
        "unused": [tensors[0].name for name, tensors in copies.items() if name not in shapes],
        "misshapen": [
            f"{tensor.name} is {list(tensor.shape)} instead of {list(shape)}"
            for name, shape in shapes.items()
            for tensor in copies.get(name, ())
            if tensor.shape != shape
        ],
    }
    if found := [
        f"{len(items)} {kind}: {_some(items)}" for kind, items in problems.items() if items
    ]:
        raise ModelLoadError(
            f"The tensors of {source} don't fit its config ({'; '.join(found)}). Check that "
            "config.json, hf_overrides and the weights describe the same model."
        )


def _check_equal(copies: list[StoredTensor], index: Index, source: str) -> None:
    first, *others = copies
    for other in others:
        if not torch.equal(first.read()[index], other.read()[index]):
            raise ModelLoadError(
                f"{source} stores one weight twice, as {first.name} and {other.name}, with "
                "different values. If they are the embedding and the output head, the config "
                "must not tie them; otherwise download or copy the model again."
            )


def _some(items: list[str]) -> str:
    hidden = len(items) - EXAMPLES_SHOWN
    return ", ".join(items[:EXAMPLES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
