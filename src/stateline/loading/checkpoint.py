"""Lists a model's stored tensors, without those that earlier saves left in its folder."""

from dataclasses import replace

from stateline.console import logger
from stateline.errors import ModelLoadError
from stateline.loading.diagnosis import ADAPTER_CONFIG, MERGE_ADAPTER
from stateline.loading.files import Checkpoint, ModelFiles
from stateline.loading.matching import by_declared_name, is_complete
from stateline.loading.tensor_files import list_tensors
from stateline.models import Model
from stateline.quantization.stored import StoredTensor


def read_checkpoint(model: Model, files: ModelFiles, load_format: str) -> list[StoredTensor]:
    """Return the tensors in the order of their files. Their data is read later."""
    first, *others = files.checkpoints(load_format)
    tensors = _choose(model, first, others[0], files.name) if others else _list_indexed(first)
    # Many repositories keep the adapter beside the weights that it was merged into.
    if files.has(ADAPTER_CONFIG):
        logger.warning(
            f"{files.name} also holds an adapter, which isn't applied. That is right only if "
            f"its weights include it. {MERGE_ADAPTER}"
        )
    return tensors


def join_quantized(model: Model, stored: list[StoredTensor], source: str) -> list[StoredTensor]:
    """Make one tensor of each quantized matrix's parts. Ignored ones are dropped unchecked."""
    if not model.quant_config:
        return stored
    used = [tensor for tensor in stored if not model.ignores(tensor.name)]
    return model.quant_config.group_tensors(used, source)


def _choose(model: Model, first: Checkpoint, second: Checkpoint, source: str) -> list[StoredTensor]:
    """Take whichever set of weights is complete. If both are, they must agree."""
    in_first, in_second = _list_if_complete(model, first), _list_if_complete(model, second)
    if in_first and in_second:
        if name := _first_difference(model, in_first, in_second):
            raise ModelLoadError(
                f"{source} holds two sets of weights, which differ in {name}: {first.name}, "
                f"and {second.name}. Delete the older one."
            )
    elif in_first or in_second:
        if in_second:
            first, second = second, first
        logger.warning(f"Loading {first.name}, since {second.name} doesn't give the whole model.")
    return _list_indexed(first)  # if neither is complete, this one's fault is then named


def _list_if_complete(model: Model, checkpoint: Checkpoint) -> list[StoredTensor] | None:
    try:
        tensors = join_quantized(model, _list_indexed(checkpoint), checkpoint.name)
    except ModelLoadError:
        return None
    return tensors if is_complete(model, tensors) else None


def _list_indexed(checkpoint: Checkpoint) -> list[StoredTensor]:
    """List a checkpoint's tensors. Of one that several shards hold, keep the index's copy."""
    tensors = [tensor for path in checkpoint.paths for tensor in list_tensors(path)]
    if not (weight_map := checkpoint.weight_map):
        return tensors
    found = {tensor.name for tensor in tensors if weight_map.get(tensor.name) == tensor.path}
    return [
        tensor if tensor.name in weight_map else replace(tensor, in_index=False)
        for tensor in tensors
        if tensor.name not in found or weight_map[tensor.name] == tensor.path
    ]


def _first_difference(
    model: Model, first: list[StoredTensor], second: list[StoredTensor]
) -> str | None:
    """Name a tensor that differs. Either set may lack what isn't needed, such as an MTP head."""
    ours, theirs = by_declared_name(model, first), by_declared_name(model, second)
    for name in filter(theirs.__contains__, ours):
        fewer, more = sorted((ours[name], theirs[name]), key=len)
        for tensor in more:
            if not any(map(tensor.equals, fewer)):
                return tensor.name
    return None
