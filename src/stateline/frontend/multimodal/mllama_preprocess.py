"""Preprocesses Mllama's prompts, in which one placeholder token stands for each image."""

from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.frontend.multimodal.images import read_image
from stateline.frontend.multimodal.tiles import PUBLISHED, Tiler
from stateline.frontend.preprocess import PromptPreprocessor
from stateline.frontend.prompts import Prompt
from stateline.frontend.validation import check_prompt
from stateline.loading.files import ModelFiles
from stateline.protocol.worker_messages import EncoderInput, ModelFacts


class MllamaPreprocessor(PromptPreprocessor):
    """Decodes and tiles a prompt's images. Without preprocessor_config.json it takes only text."""

    def __init__(self, config: EngineConfig, files: ModelFiles, facts: ModelFacts) -> None:
        super().__init__(config, files, facts)
        self.image_token_id = self.hf_config.get("image_token_index") or 128_256
        settings = files.image_processor_config
        if settings is None and config.load_format == "dummy":
            settings = PUBLISHED
        vision = self.hf_config.get("vision_config") or {}
        self.tiler = None if settings is None else Tiler(vision, settings)

    def preprocess(self, name: str, prompt: Prompt) -> Prompt:
        self._refuse_encoder_prompt(name, prompt)
        marks = [at for at, token in enumerate(prompt.token_ids) if token == self.image_token_id]
        self._check_count(name, len(prompt.images), len(marks))
        check_prompt(name, prompt.token_ids, self.facts, self.image_token_id)
        if not marks:
            return prompt
        if self.tiler is None:
            raise ModelLoadError(
                "The model has no preprocessor_config.json, which says how to prepare its images. "
                "Put that file beside config.json."
            )
        inputs = []
        for index, (given, first) in enumerate(zip(prompt.images, marks, strict=True)):
            image = read_image(f"{name}'s image" + f" {index}" * (len(marks) > 1), given)
            inputs.append(
                EncoderInput.of(*self.tiler.cut(image), first, _end_of_view(marks, index))
            )
        return prompt._replace(images=(), encoder_inputs=tuple(inputs))

    def _check_count(self, name: str, images: int, marks: int) -> None:
        if images != marks:
            raise InvalidArgumentError(
                f"{name} has {images} image(s) and {marks} image token(s) (<|image|>, id "
                f"{self.image_token_id}). Give it one token for each image. In a chat, the "
                "template must write them."
            )
        if images > self.facts.max_encoder_inputs:
            raise InvalidArgumentError(
                f"{name} has {images} image(s), and the limit is {self.facts.max_encoder_inputs}. "
                f'Pass fewer, or start with limit_mm_per_prompt={{"image": {images}}} and the '
                "memory for them."
            )


def _end_of_view(marks: list[int], index: int) -> int | None:
    """Return where tokens stop attending to an image: at the next one with text before it."""
    later = range(index + 1, len(marks))
    return next((marks[at] for at in later if marks[at] > marks[at - 1] + 1), None)
