"""Finds the zeros that an interrupted download, copy or save leaves in a file of the right size.

Real models have zeros too: norms, biases, gates, adapters, padding, pruned rows and columns, and
the output projections of added layers. Those follow the model's structure. Damage is a run of
zero bytes that doesn't, so these checks look at where a run starts and ends.
"""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import NoReturn

from torch import Tensor

from stateline.errors import ModelLoadError
from stateline.layers.weight import Index
from stateline.loading.diagnosis import how_to_replace
from stateline.models import Model
from stateline.quantization.stored import StoredTensor, bits

_PROBE = 4  # values at one end of a row; in a dense matrix they are never all zero by chance
_DENSE = 0.99  # the share of rows with no zero among those values, in a dense matrix
_MATRICES_IN_A_BLOCK = 5  # the most that a mixer or an MLP has: Qwen3.5's DeltaNet


def check_matrix(stored: StoredTensor, values: Tensor, held: Sequence[Index]) -> None:
    """Check the `held` pieces of a tensor, whose `values` have just been read and copied."""
    if stored.in_file:  # reading it has reordered all of it
        _check_rows(stored, stored.in_file(), ())
        return
    for index in held:  # an index counts columns, and a packed matrix has bytes
        _check_rows(stored, values, index if values.shape == stored.shape else index[:1])


def _check_rows(stored: StoredTensor, values: Tensor, held: Index) -> None:
    """Refuse a matrix in which a run of zero rows starts or ends in the middle of a row.

    Normally this reads one cache line of each row that is `held`, and has just been copied.
    """
    if values.dim() < 2 or values.shape[-1] <= _PROBE:
        return
    if bits(values)[held][..., :_PROBE].any(-1).all():
        return
    rows = bits(values).flatten(0, -2)
    suspects = ~rows[:, :_PROBE].any(1)
    is_zero = suspects.masked_scatter(suspects, ~rows[suspects].any(1))
    before_run, after_run = is_zero.roll(-1), is_zero.roll(1)
    before_run[-1] = after_run[0] = False
    first, last = rows[:, :_PROBE], rows[:, -_PROBE:]
    for ends, far_ends, beside_run in [(last, first, before_run), (first, last, after_run)]:
        # A row that has underflowed has zeros, of either sign, at its far end too.
        is_cut = beside_run & ~ends.any(1) & (far_ends << 1).all(1)
        # In a sparse or padded matrix, other rows have zeros there too.
        others = ends[~is_zero & ~is_cut]
        if is_cut.any() and len(others) and others.all(1).float().mean() >= _DENSE:
            _refuse(stored, f"a run of zeros cuts through a row of {stored.name}")


def check_ends_of_files(model: Model, stored: Sequence[StoredTensor]) -> None:
    """Refuse a file that ends in more zeros than its tensors can account for.

    Normally this reads one value of each file, and one of the embedding and the head.
    """
    tables = {*model.decoder.embedding.segments, *model.decoder.head.segments}

    def is_table(tensor: StoredTensor) -> bool:
        return model.declared_name(tensor.name) in tables

    used = [tensor for tensor in stored if not model.ignores(tensor.name) and all(tensor.shape)]
    used = [tensor for tensor in used if not tensor.name.endswith(("_zero_point", ".qzeros"))]
    for table in filter(is_table, used):
        if _is_zero(table):
            _refuse(table, f"{table.name} is all zeros")

    for _, of_file in groupby(reversed(used), key=lambda tensor: tensor.path):
        last_first = list(of_file)
        tail = list(takewhile(_is_zero, last_first))
        matrices = [tensor for tensor in tail if len(tensor.shape) > 1]
        if sum(map(_is_dense_projection, matrices)) > _MATRICES_IN_A_BLOCK:
            _refuse(tail[0], f"it is all zeros from {tail[-1].name} on")
        # Only an embedding or a head has padding that may happen to adjoin a zero matrix.
        before = last_first[len(tail)] if len(tail) < len(last_first) else None
        if matrices and before and not is_table(before) and _ends_in_zero_row(before):
            _refuse(before, f"it is all zeros from within {before.name} on")


def _is_zero(tensor: StoredTensor) -> bool:
    values = bits(tensor.read())
    first, last = ((end,) * values.dim() for end in (0, -1))
    return not (values[first] or values[last] or values.any())


def _ends_in_zero_row(tensor: StoredTensor) -> bool:
    return len(tensor.shape) > 1 and not bits(tensor.read()).flatten(0, -2)[-1].any()


def _is_dense_projection(tensor: StoredTensor) -> bool:
    """Experts and adapters don't count, since any number of them may be pruned or unused."""
    return len(tensor.shape) == 2 and "expert" not in tensor.name and "adapter" not in tensor.name


def _refuse(tensor: StoredTensor, evidence: str) -> NoReturn:
    raise ModelLoadError(
        f"{tensor.path} is damaged, as by an interrupted download or copy: {evidence}. "
        f"{how_to_replace(tensor.path)}"
    )
