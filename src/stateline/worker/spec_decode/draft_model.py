"""Finds the draft model, and checks that it can serve its target."""

from dataclasses import replace
from typing import NamedTuple

from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError
from stateline.loading.files import ModelFiles
from stateline.models import Model, build_model
from stateline.models.base.model import ImageOptions


class DraftModel(NamedTuple):
    """A draft model that is built, and the files that its weights will come from."""

    model: Model
    files: ModelFiles


def open_draft(config: EngineConfig, target: Model) -> DraftModel | None:
    speculation = config.speculative_config
    if not (speculation and speculation.model):
        return None
    files = ModelFiles.open(speculation.model, speculation.revision, config.download_dir)
    # With no image settings, a draft gets no inline tower, and reads such images as placeholders.
    images = ImageOptions(text_only_because=target.text_only_because)
    model = build_model(files.config, {}, images=images, batch_invariant=config.batch_invariant)
    model = replace(model, build_draft_head=None)  # never offered
    sizes = model.decoder.vocab_size, target.decoder.vocab_size
    if sizes[0] != sizes[1]:
        raise InvalidArgumentError(
            f"The draft model has a vocabulary of {sizes[0]:,} tokens, and its target one of "
            f"{sizes[1]:,}. Choose a draft with the same tokenizer, or the method 'ngram'."
        )
    if model.decoder.encoder and _encoder_facts(model) != _encoder_facts(target):
        raise InvalidArgumentError(
            f"The draft model, a {model.architecture}, has an encoder that can't take its "
            "target's inputs. Choose a draft without an encoder."
        )
    return DraftModel(model, files)


def _encoder_facts(model: Model) -> tuple[object, ...] | None:
    if not (encoder := model.decoder.encoder):
        return None
    largest = encoder.largest_input()
    shapes = {name: array.shape for name, array in largest.data.items()}
    return model.architecture, model.max_length, largest.length, shapes
