"""Unties the output head where the config ties it, but training has given it other values."""

from collections.abc import Sequence

from stateline.console import logger
from stateline.layers.decoder import Decoder
from stateline.models.base.model import HEAD, Model
from stateline.quantization.stored import StoredTensor


def untie_if_stored_apart(model: Model, stored: Sequence[StoredTensor]) -> None:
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
