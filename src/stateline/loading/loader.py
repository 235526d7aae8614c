"""Gives every weight of a model its data, from a checkpoint or at random."""

from collections import Counter, defaultdict
from math import prod
from zlib import crc32

import torch

from stateline.console import logger, progress
from stateline.errors import ModelLoadError
from stateline.layers.decoder import Decoder
from stateline.layers.matrix import matrices_of
from stateline.layers.weight import Weight, weights_of
from stateline.loading import zeros
from stateline.loading.checkpoint import join_quantized, read_checkpoint
from stateline.loading.files import ModelFiles
from stateline.loading.kv_scales import load_kv_scales, mention_unused_kv_scales
from stateline.loading.matching import by_declared_name, match_tensors
from stateline.models.base.model import DRAFT_HEAD, HEAD, Model
from stateline.quantization.quant_method import UNQUANTIZED
from stateline.quantization.stored import StoredTensor

DUMMY_CHUNK = 1 << 24  # elements drawn at once


def load_weights(
    model: Model,
    files: ModelFiles,
    load_format: str,
    device: torch.device,
    dtype: torch.dtype,
    fp8_kv: bool = False,
) -> None:
    """Check every name and shape first, then copy this rank's shard of each tensor in turn."""
    sources = None
    if load_format != "dummy":
        stored = model.opened.copy() or open_checkpoint(model, files, load_format)
        model.opened.clear()  # or the files would stay mapped
        sources = _find_sources(model, stored, files.name)
        if fp8_kv:
            load_kv_scales(model, stored, files.name, device)
        else:
            mention_unused_kv_scales(stored)
    weights = weights_of(model.decoder)  # only now, since the checkpoint may have untied the head
    for weight in weights:
        weight.allocate(device, dtype)
    held = [weight for weight in weights if len(weight.shard)]
    if sources is None:
        _fill_at_random(held, device)
    else:
        _copy(sources, held, dtype)
    for weight in weights:
        weight.finish_loading()


def adopt_stored_formats(model: Model, files: ModelFiles, load_format: str) -> None:
    """Let a quantized checkpoint's tensors overrule its config's lists, which tools write loosely.

    Call it before the model is sized or sharded. The tensors are kept for `load_weights`.
    """
    if model.quant_config and load_format != "dummy":
        model.opened[:] = open_checkpoint(model, files, load_format)
        copies = by_declared_name(model, model.opened)
        _set_methods(model, {name: tensors[0] for name, tensors in copies.items()})


def open_checkpoint(
    model: Model, files: ModelFiles, load_format: str, needs_draft_head: bool = True
) -> list[StoredTensor]:
    """List the checkpoint's tensors, with each quantized matrix as one."""
    stored = read_checkpoint(model, files, load_format)
    if needs_draft_head:
        _check_draft_head(model, stored, files.name)
    zeros.check_ends_of_files(model, stored)
    return join_quantized(model, stored, files.name)


def _set_methods(model: Model, sources: dict[str, StoredTensor]) -> None:
    """A matrix that lacks a tensor is left for `match_tensors` to refuse."""
    for matrix in matrices_of(model.decoder):
        if all(name in sources for name in matrix.segments):
            matrix.set_methods({name: sources[name].method for name in matrix.segments})


def _find_sources(model: Model, stored: list[StoredTensor], source: str) -> dict[str, StoredTensor]:
    """Find each declared name's stored tensor, and make the model agree with them."""
    _untie_if_stored_apart(model, stored)
    sources = match_tensors(model, stored, source)
    if model.quant_config:
        _set_methods(model, sources)
    return sources


def _check_draft_head(model: Model, stored: list[StoredTensor], source: str) -> None:
    """Refuse a draft head that isn't stored, and point out a stored one that isn't used."""
    is_stored = any(model.is_of_draft_head(tensor.name) for tensor in stored)
    if model.uses_draft_head and not is_stored:
        raise ModelLoadError(
            f"speculative_config's method is 'mtp', but {source} has no draft head: no tensor is "
            f"named {DRAFT_HEAD}*. Fine-tuning and quantizing often drop it. Use a checkpoint "
            "that has it, or the method 'ngram' or 'draft_model'."
        )
    if is_stored and model.build_draft_head and not model.uses_draft_head:
        logger.info(
            "The checkpoint's draft head isn't loaded. To speculate with it, pass "
            'speculative_config={"method": "mtp", "num_speculative_tokens": 3}'
        )


def _untie_if_stored_apart(model: Model, stored: list[StoredTensor]) -> None:
    """Give the model a head of its own if the stored head differs from the stored embedding.

    A rank compares only its own rows. Ranks need not agree: where the rows are equal, so are
    the tied and the untied logits.
    """
    decoder, embedding = model.decoder, model.decoder.embedding
    # A plug-in's own Decoder may use the embedding as its head in ways that can't be seen here.
    if decoder.head is not embedding or type(decoder) is not Decoder or HEAD in embedding.segments:
        return
    copies = [tensor for tensor in stored if model.declared_name(tensor.name) in embedding.segments]
    heads = [tensor for tensor in copies if tensor.name.endswith(HEAD)]
    embeddings = [tensor for tensor in copies if tensor not in heads]
    if not (heads and embeddings):
        return
    pieces = embedding.pieces(0, embedding.whole_shape[0])
    if not all(heads[0].equals(embeddings[0], index) for index, _ in pieces):
        decoder.untie_head(HEAD)
        logger.warning(
            f"The config ties the output head, but {heads[0].name} differs from "
            f"{embeddings[0].name}, so each is used as stored. Set tie_word_embeddings to false."
        )


def _copy(sources: dict[str, StoredTensor], weights: list[Weight], dtype: torch.dtype) -> None:
    """Copy in the files' order. They are mapped, so only this rank's pieces are read from disk."""
    targets: dict[str, list[tuple[Weight, int]]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    for weight in weights:
        # With expert parallelism, most stored tensors are another rank's.
        own = [segment for segment in weight.stored_rows() if any(weight.pieces(*segment[1:]))]
        row_bytes = weight.nbytes(dtype) / max(sum(rows for _, _, rows in own), 1)
        for name, first_row, rows in own:
            targets[name].append((weight, first_row))
            sizes[name] += round(rows * row_bytes)
    names = [name for name in sources if name in targets]
    with progress("Loading weights", sum(sizes[name] for name in names), unit="bytes") as advance:
        for name in names:
            source = sources[name]
            tensors = source.read_all()
            for weight, first_row in targets[name]:
                weight.load(name, first_row, source.method, tensors)
                held = [index for index, _ in weight.pieces(first_row, source.shape[0])]
                zeros.check_matrix(source, tensors["weight"], held)
            advance(sizes[name])


def _fill_at_random(weights: list[Weight], device: torch.device) -> None:
    """Draw each weight whole, in float32, and from a seed of its own.

    So on one kind of device, every sharding, dtype and format gets the same model, rounded.
    """
    generator = torch.Generator(device)
    for weight in weights:
        generator.manual_seed(crc32(next(iter(weight.segments)).encode()))
        rest = weight.whole_shape[1:]
        at_once = max(1, DUMMY_CHUNK // prod(rest))
        for name, first_row, rows in weight.stored_rows():
            for done in range(0, rows, at_once):
                shape = min(at_once, rows - done), *rest
                empty = torch.empty(shape, dtype=torch.float32, device=device)
                drawn = {"weight": weight.dummy(empty, generator)}
                weight.load(name, first_row + done, UNQUANTIZED, drawn)
