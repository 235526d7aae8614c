"""What the prompts of all models with images share: one placeholder token for each image."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from stateline.errors import InvalidArgumentError
from stateline.frontend.multimodal.images import Picture, read_image
from stateline.frontend.preprocess import PromptPreprocessor
from stateline.frontend.prompts import Prompt
from stateline.frontend.validation import check_prompt


class ImagePreprocessor(PromptPreprocessor, ABC):
    """Counts a prompt's images against its placeholders. A subclass then prepares them."""

    image_token: str  # as the published tokenizers spell it

    def preprocess(self, name: str, prompt: Prompt) -> Prompt:
        self._refuse_encoder_prompt(name, prompt)
        marks = []
        if self.image_token_id in prompt.token_ids:  # faster, for the prompts that have none
            marks = [at for at, id_ in enumerate(prompt.token_ids) if id_ == self.image_token_id]
        self._check_count(name, len(prompt.images), len(marks))
        check_prompt(name, prompt.token_ids, self.facts, self.image_token_id)
        return self._encode_images(name, prompt, marks)._replace(images=()) if marks else prompt

    @abstractmethod
    def _encode_images(self, name: str, prompt: Prompt, marks: list[int]) -> Prompt:
        """Return the prompt with its `encoder_inputs`, given its placeholders' positions."""

    def _counts_agree(self, images: int, marks: int) -> bool:
        return images == marks

    def _check_count(self, name: str, images: int, marks: int) -> None:
        if not self._counts_agree(images, marks):
            raise self._miscounted(name, images, marks)
        if images > self.facts.max_encoder_inputs:
            raise InvalidArgumentError(
                f"{name} has {images} image(s), and the limit is {self.facts.max_encoder_inputs}. "
                f'Pass fewer, or start with limit_mm_per_prompt={{"image": {images}}} and the '
                "memory for them."
            )

    def _miscounted(self, name: str, images: int, marks: int) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{name} has {images} image(s) and {marks} image token(s) ({self.image_token}, id "
            f"{self.image_token_id}). Give it one token for each image. In a chat, the "
            "template must write them."
        )


def read_images(name: str, prompt: Prompt) -> Iterator[tuple[str, Picture]]:
    """Decode a prompt's images one at a time. Each comes with its name in errors."""
    for index, given in enumerate(prompt.images):
        image_name = f"{name}'s image" + f" {index}" * (len(prompt.images) > 1)
        yield image_name, read_image(image_name, given)
