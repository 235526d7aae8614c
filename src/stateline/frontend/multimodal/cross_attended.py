"""Prompts whose images are cut into tiles, and read through cross-attention."""

from stateline.config.engine import EngineConfig
from stateline.config.image_settings import CLIP_COLOURS
from stateline.errors import ModelLoadError
from stateline.frontend.multimodal.image_prompts import ImagePreprocessor, read_images
from stateline.frontend.multimodal.tiles import Tiler
from stateline.frontend.prompts import Prompt
from stateline.loading.files import ModelFiles
from stateline.protocol.worker_messages import EncoderInput, ModelFacts


class TiledImagePreprocessor(ImagePreprocessor):
    """Decodes and tiles a prompt's images. Without preprocessor_config.json it takes only text."""

    image_token = "<|image|>"

    def __init__(self, config: EngineConfig, files: ModelFiles, facts: ModelFacts) -> None:
        super().__init__(config, files, facts)
        self.image_token_id = self.hf_config.get("image_token_index") or 128_256
        settings = files.image_settings(config.load_format)
        vision = self.hf_config.get("vision_config") or {}
        self.tiler = None if settings is None else Tiler(vision, settings or CLIP_COLOURS)

    def _encode_images(self, name: str, prompt: Prompt, marks: list[int]) -> Prompt:
        if self.tiler is None:
            raise ModelLoadError(
                "The model has no preprocessor_config.json, which says how to prepare its images. "
                "Put that file beside config.json."
            )
        inputs = [
            EncoderInput.of(*self.tiler.cut(image), marks[index], _end_of_view(marks, index))
            for index, (_, image) in enumerate(read_images(name, prompt))
        ]
        return prompt._replace(encoder_inputs=tuple(inputs))


def _end_of_view(marks: list[int], index: int) -> int | None:
    """Return where tokens stop attending to an image: at the next one with text before it."""
    later = range(index + 1, len(marks))
    return next((marks[at] for at in later if marks[at] > marks[at - 1] + 1), None)
