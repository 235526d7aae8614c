"""Checks the tensors that a trainer sends, one by one, and finds their declared names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from torch import Tensor

from stateline.config import checks
from stateline.errors import ModelLoadError
from stateline.loading.diagnosis import MERGE_ADAPTER
from stateline.loading.matching import by_declared_name, check_dtypes, is_harmless
from stateline.loading.tensor_files import describe_tensor
from stateline.models import Model
from stateline.quantization.stored import StoredTensor

_SOURCE = "the update"
_PAIRS = "pairs of a name and a tensor"

Shapes = Mapping[str, tuple[int, ...]]  # by declared name


def match_named_tensors(
    model: Model, shapes: Shapes, pairs: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, StoredTensor]]:
    """Yield each tensor under its declared name. A stack of experts is yielded as its matrices.

    A quantized matrix comes as several tensors, so those wait on the host until the pairs end. So
    do the parts of a joinable weight that is cut otherwise than it is declared.
    """
    if not isinstance(pairs, Iterable):
        raise checks.invalid("The weights", _PAIRS, pairs)
    parts, cut_otherwise = [], []
    joinable = {name for weight in model.joinable.values() for name in weight.segments}
    for pair in pairs:
        match pair:
            case str(name), Tensor() as tensor if not tensor.is_meta:
                given = describe_tensor(name, tensor, Path(_SOURCE))
            case _:
                raise checks.invalid("The weights", f"{_PAIRS} that holds values", pair)
        found = by_declared_name(model, [given])
        is_plain = given.is_plain_float and found.keys() <= shapes.keys()
        if model.quant_config and found and not is_plain:
            parts.append(_copied_to_host(given))
        elif name in joinable and given.shape != shapes[name]:
            cut_otherwise.append(_copied_to_host(given))
        else:
            yield from _checked(shapes, found)
    yield from _checked(shapes, by_declared_name(model, cut_otherwise))
    if model.quant_config and parts:
        joined = model.quant_config.group_tensors(parts, _SOURCE)
        yield from _checked(shapes, by_declared_name(model, joined))


def _copied_to_host(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, read=tensor.read().to("cpu", copy=True).detach)


def _checked(
    shapes: Shapes, found: Mapping[str, list[StoredTensor]]
) -> Iterator[tuple[str, StoredTensor]]:
    for name, (tensor, *_) in found.items():
        if name not in shapes:
            if is_harmless(tensor):
                continue
            raise ModelLoadError(
                f"The model has no weight {tensor.name!r}. {_remedy(name, shapes)}"
            )
        check_dtypes([tensor], _SOURCE.capitalize())
        if tensor.shape != shapes[name]:
            raise ModelLoadError(
                f"{tensor.name} is {list(tensor.shape)} instead of {list(shapes[name])}. Send it "
                "whole, and not a rank's shard."
            )
        yield name, tensor


def _remedy(name: str, shapes: Shapes) -> str:
    if ".lora_" in name:
        return MERGE_ADAPTER
    similar = get_close_matches(name[:200], shapes, n=1, cutoff=0.8)
    return f"Did you mean {similar[0]!r}?" if similar else "Use the checkpoint's names."
