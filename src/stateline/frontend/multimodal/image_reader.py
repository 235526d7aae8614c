"""The reader for a model whose prompts mark each image with one token."""

from collections.abc import Mapping
from typing import Any

from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.frontend.multimodal.images import read_image
from stateline.frontend.multimodal.tiles import Tiler
from stateline.frontend.prompts import Prompt
from stateline.frontend.readers import TextReader
from stateline.frontend.validation import check_prompt
from stateline.protocol.worker_messages import EncoderInput, ModelFacts


class ImageReader(TextReader):
    """Without the `preprocessor`'s settings it reads text, and refuses images."""

    def __init__(
        self, facts: ModelFacts, config: Mapping[str, Any], preprocessor: Mapping[str, Any] | None
    ) -> None:
        super().__init__(facts)
        self.image_token_id = config.get("image_token_index") or 128_256
        vision = config.get("vision_config") or {}
        self.tiler = None if preprocessor is None else Tiler(vision, preprocessor)

    def read(self, name: str, prompt: Prompt) -> Prompt:
        self.refuse_two_parts(name, prompt)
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
    """An image is seen until the next one that has text before it."""
    later = range(index + 1, len(marks))
    return next((marks[at] for at in later if marks[at] > marks[at - 1] + 1), None)
