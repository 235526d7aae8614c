"""Builds a model as an engine's settings and the model's files ask for it."""

from functools import partial

from stateline.config.engine import EngineConfig
from stateline.distributed import ALONE, Ranks
from stateline.loading.files import ModelFiles
from stateline.loading.tensor_files import list_tensors
from stateline.models import Model, build_model
from stateline.models.base.model import ImageOptions


def build_configured(
    config: EngineConfig, files: ModelFiles, ranks: Ranks = ALONE, *, has_tower: bool = True
) -> Model:
    """Build a rank's part of the model, with its draft head and its vision tower if they are used.

    `has_tower` is false once the checkpoint is known to lack the tower.
    """
    images = ImageOptions(
        partial(files.image_settings, config.load_format), config.mm_processor_kwargs
    )
    if config.language_model_only:
        images = images._replace(text_only_because="language_model_only is set")
    elif config.max_images == 0:
        images = images._replace(text_only_because="limit_mm_per_prompt allows no image")
    elif not has_tower:
        images = images._replace(text_only_because="the checkpoint has no vision tower")
    return build_model(
        files.config,
        config.hf_overrides,
        ranks,
        with_draft_head=config.uses_draft_head,
        max_model_len=config.max_model_len,
        expert_parallel=config.enable_expert_parallel,
        images=images,
        batch_invariant=config.batch_invariant,
    )


def lacks_tower(model: Model, files: ModelFiles, load_format: str) -> bool:
    """Whether the model has a vision tower, but its checkpoint has none of that tower's tensors.

    Fine-tuning on text often drops them, and keeps the config. This downloads the weights.
    """
    if not (model.vision and model.decoder.encoder) or load_format == "dummy":
        return False
    stored = (tensor for path in files.weight_files(load_format) for tensor in list_tensors(path))
    return not any(model.is_of_tower(tensor.name) for tensor in stored)
