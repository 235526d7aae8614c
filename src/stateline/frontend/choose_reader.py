"""Chooses the reader that a model's config calls for."""

from stateline.config.engine import EngineConfig
from stateline.errors import ModelLoadError
from stateline.frontend.defaults import overridden
from stateline.frontend.readers import SourceReader, TextReader
from stateline.loading.files import ModelFiles
from stateline.protocol.worker_messages import ModelFacts


def choose_reader(engine: EngineConfig, files: ModelFiles, facts: ModelFacts) -> TextReader:
    config = overridden(files.config, engine.hf_overrides)
    if config.get("model_type") == "mllama":
        # Only a model that takes images pays for importing Pillow.
        from stateline.frontend.multimodal.image_reader import ImageReader
        from stateline.frontend.multimodal.tiles import PUBLISHED

        preprocessor = files.image_processor_config
        if preprocessor is None and engine.load_format == "dummy":
            preprocessor = PUBLISHED
        return ImageReader(facts, config, preprocessor)
    if config.get("is_encoder_decoder", config.get("model_type") == "bart"):
        return SourceReader(facts, config | files.generation_config | engine.hf_overrides)
    if facts.max_encoder_inputs:
        raise ModelLoadError(
            f"{facts.architecture} has an encoder, but its config doesn't say what that reads. "
            "Set model_type or is_encoder_decoder in config.json."
        )
    return TextReader(facts)
