"""Says which of a model's matrices will be in 8 bits, so that it can be sized before it loads."""

from collections.abc import Mapping
from dataclasses import dataclass

from stateline.layers.matrix import matrices_of
from stateline.loading.tensor_files import StoredTensor
from stateline.models.base.model import Model
from stateline.quantization.scheme import Scheme


@dataclass(frozen=True, kw_only=True)
class Fp8Model(Model):
    """A model whose checkpoint is in 8 bits."""

    scheme: Scheme


def as_published(model: Model, scheme: Scheme) -> Fp8Model:
    """This goes by the config's lists, and so needs no weights."""
    for matrix in matrices_of(model.decoder):
        groups = {name: scheme.group_of(_spellings(model, name)) for name in matrix.segments}
        narrow = {name: g.block[1] if g.block else None for name, g in groups.items() if g}
        matrix.quantise(narrow, scheme.narrow_inputs)
    return Fp8Model(**vars(model), scheme=scheme)


def as_stored(model: Fp8Model, sources: Mapping[str, StoredTensor]) -> None:
    """The tensors have the last word: tools differ in what their lists leave unsaid."""
    for matrix in matrices_of(model.decoder):
        scales = {name: sources[name].scales for name in matrix.segments}
        narrow = {name: stored.block for name, stored in scales.items() if stored}
        matrix.quantise(narrow, model.scheme.narrow_inputs)


def quantise_on_loading(model: Model) -> None:
    """A checkpoint that is in 8 bits already stays as its authors left it."""
    if not isinstance(model, Fp8Model):
        for matrix in matrices_of(model.decoder):
            matrix.quantise(dict.fromkeys(matrix.segments))


def _spellings(model: Model, declared: str) -> set[str]:
    others = (
        stored + declared.removeprefix(prefix)
        for stored, prefix in model.renamed.items()
        if declared.startswith(prefix)
    )
    return {name.removesuffix(".weight") for name in (declared, *others)}
