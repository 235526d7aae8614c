"""Pairs a checkpoint's tensors with those that a model declares, and names every mismatch."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from stateline.errors import ModelLoadError
from stateline.layers.weight import Index, Weight, weights_of
from stateline.loading.diagnosis import MERGE_ADAPTER
from stateline.models import Model
from stateline.quantization.quant_method import UNQUANTIZED
from stateline.quantization.stored import StoredTensor, bits

EXAMPLES_SHOWN = 4
# What tools store beside a model's weights, and no output depends on.
_HARMLESS = re.compile(
    r"""
    (.*\.)?(
        rotary_(pos_)?emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)  # RoPE's tables
        | position_ids
        | _extra_state          # Transformer Engine's records of its scales
        | (k|v|kv)_scale        # for a quantized KV cache
    )
    | v_head\..*                # the value head of TRL's reinforcement learning
    """,
    re.VERBOSE,
)


def match_tensors(
    model: Model, stored: Iterable[StoredTensor], source: str, needs_draft_head: bool = True
) -> dict[str, StoredTensor]:
    """Return the stored tensor for each declared name, in the order of the files.

    Every rank checks the whole model's names and shapes, but reads only the values that it holds.
    """
    copies = by_declared_name(model, stored)
    shapes = _declared_shapes(model, copies)
    if not (needs_draft_head or any(map(model.is_of_draft_head, copies))):
        shapes = {name: of for name, of in shapes.items() if not model.is_of_draft_head(name)}
    if any(".lora_A." in name for name in copies.keys() - shapes.keys()):
        raise ModelLoadError(f"{source} holds a LoRA adapter that isn't merged. {MERGE_ADAPTER}")
    copies = {name: of for name, of in copies.items() if name in shapes or not is_harmless(of[0])}
    # Packed codes may stand in for a missing `weight` under another name, such as `qweight`.
    lacking = {name.rpartition(".")[0] for name in shapes.keys() - copies.keys()}
    weights = [name for name in copies if name in shapes or name.rpartition(".")[0] in lacking]
    check_dtypes([tensor for name in weights for tensor in copies[name]], source)
    _check_names_and_shapes(shapes, copies, source)
    for weight in weights_of(model.decoder):
        for name, first_row, rows in weight.stored_rows():
            if len(copies.get(name, ())) > 1:
                for index, _ in weight.pieces(first_row, rows):
                    _check_equal(copies[name], index, source)
    return {name: tensors[0] for name, tensors in copies.items()}


def is_complete(model: Model, stored: Iterable[StoredTensor]) -> bool:
    """Whether every weight of the model is among these tensors, in its right shape."""
    copies = by_declared_name(model, filter(_is_readable, stored))
    shapes = _declared_shapes(model, copies)
    return all(name in copies and copies[name][0].shape == shapes[name] for name in shapes)


def by_declared_name(model: Model, stored: Iterable[StoredTensor]) -> dict[str, list[StoredTensor]]:
    """Group the tensors that aren't ignored. A tied weight may have several copies."""
    copies = defaultdict(list)
    for tensor in _unstack(model, stored):
        if not model.ignores(tensor.name):
            name = model.declared_name(tensor.name)
            copies[name].append(_unflattened(tensor, model.padded_vectors.get(name)))
    for name, weight in model.joinable.items():
        _cut_into_segments(copies, [name] if name in copies else list(weight.segments), weight)
    return dict(copies)


def _declared_shapes(model: Model, stored_names: Container[str]) -> dict[str, tuple[int, ...]]:
    return {
        name: weight.stored_shape(name)
        for weight in (*weights_of(model.decoder), *model.elsewhere)
        for name in weight.segments
        if name in stored_names or not weight.optional
    }


def _unflattened(tensor: StoredTensor, shape: tuple[int, ...] | None) -> StoredTensor:
    """Give a flat vector its declared shape. Kimi's A_log is stored as [1, 1, head, 1] or flat."""
    if not shape or tensor.shape != (max(shape),):
        return tensor
    return replace(tensor, shape=shape, read=lambda: tensor.read().view(shape), in_file=None)


def _cut_into_segments(
    copies: dict[str, list[StoredTensor]], names: list[str], weight: Weight
) -> None:
    """Replace the tensors `names` by the weight's segments, if they hold its rows cut otherwise.

    transformers joins a delta rule's three convolutions, and saves them as three equal parts.
    """
    parts = [copies[name][0] for name in names if name in copies]
    whole, rest = weight.whole_shape[0], weight.whole_shape[1:]
    rows = [part.shape[0] for part in parts if part.shape[1:] == rest]
    if len(rows) < len(parts) or sum(rows) != whole or rows == list(weight.segments.values()):
        return

    def read_rows(first: int, count: int) -> Tensor:
        return torch.cat([part.read() for part in parts])[first : first + count]

    for name in names:
        copies.pop(name, None)
    for name, first, count in weight.stored_rows():
        read = partial(read_rows, first, count)
        segment = replace(parts[0], name=name, shape=(count, *rest), read=read, in_file=None)
        copies.setdefault(name, []).append(segment)


def _unstack(model: Model, stored: Iterable[StoredTensor]) -> Iterator[StoredTensor]:
    """List a stack of experts as the matrices that it holds."""
    read_stack = lru_cache(maxsize=4)(lambda read: read())  # a stack and its extras are read once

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
                read = partial(read_part, tensor.read, **place)
                extras = {key: partial(read_part, of, **place) for key, of in tensor.extras.items()}
                shape = rows, width
                yield replace(
                    tensor, name=name, shape=shape, read=read, extras=extras, in_file=None
                )


def is_harmless(tensor: StoredTensor) -> bool:
    """Whether the model computes the same without this tensor, which it doesn't declare."""
    if not tensor.in_index or _HARMLESS.fullmatch(tensor.name):
        return True
    # Some quantizers give every projection a bias, which stays behind as zeros.
    return tensor.name.endswith(".bias") and not bits(tensor.read()).any()


def _is_readable(tensor: StoredTensor) -> bool:
    """An FP8 or integer tensor that has not been joined with its scales is not."""
    return tensor.method is not UNQUANTIZED or tensor.is_plain_float


def check_dtypes(tensors: list[StoredTensor], source: str) -> None:
    if wrong := [f"{t.name} is {t.dtype}" for t in tensors if not _is_readable(t)]:
        raise ModelLoadError(
            f"{source} has weights that are not 16-, 32- or 64-bit floats: {some_of(wrong)}. "
            "Use a checkpoint that is not quantized, or one with a scale for each such tensor, "
            "and a quantization_config that describes them."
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
        f"{len(items)} {kind}: {some_of(items)}" for kind, items in problems.items() if items
    ]:
        raise ModelLoadError(
            f"The tensors of {source} don't fit its config ({'; '.join(found)}). Check that "
            "config.json, hf_overrides and the weights describe the same model."
        )


def _check_equal(copies: list[StoredTensor], index: Index, source: str) -> None:
    first, *others = copies
    for other in others:
        if not first.equals(other, index):
            raise ModelLoadError(
                f"{source} stores one weight twice, as {first.name} and {other.name}, with "
                "different values. If they are the embedding and the output head, set "
                "tie_word_embeddings to false; otherwise download or copy the model again."
            )


def some_of(items: list[str]) -> str:
    hidden = len(items) - EXAMPLES_SHOWN
    return ", ".join(items[:EXAMPLES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
