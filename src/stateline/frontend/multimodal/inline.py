"""Prompts whose images become tokens: each placeholder expands to one for every merged patch."""

from dataclasses import replace

import numpy as np

from stateline.config.engine import EngineConfig
from stateline.config.hf_config import Config
from stateline.config.image_settings import (
    MAX_ASPECT_RATIO,
    PatchSettings,
    read_image_token_id,
    read_patch_shape,
)
from stateline.errors import InvalidArgumentError
from stateline.frontend.multimodal.image_prompts import ImagePreprocessor, read_images
from stateline.frontend.multimodal.images import Picture
from stateline.frontend.prompts import Prompt
from stateline.frontend.validation import check_length
from stateline.loading.files import ModelFiles
from stateline.protocol.worker_messages import EncoderInput, ModelFacts


class InlineImagePreprocessor(ImagePreprocessor):
    """Resizes a prompt's images to whole tokens, and expands their placeholders.

    It also takes a prompt that is expanded already, such as an earlier `prompt_token_ids`.
    """

    image_token = "<|image_pad|>"
    image_token_id: int

    def __init__(self, config: EngineConfig, files: ModelFiles, facts: ModelFacts) -> None:
        super().__init__(config, files, facts)
        model = Config(self.hf_config, {})
        self.image_token_id = read_image_token_id(model)
        self._opening = model.count("vision_start_token_id", 248_053)
        self._closing = model.count("vision_end_token_id", 248_054)
        shape = read_patch_shape(model.section("vision_config"))
        settings = files.image_settings(config.load_format) or {}
        self.settings = PatchSettings(settings, shape, config.mm_processor_kwargs)

    def _placeholder(self) -> list[int]:
        return [self._opening, self.image_token_id, self._closing]

    def _counts_agree(self, images: int, marks: int) -> bool:
        return images == marks or 0 < images < marks  # only their sizes can tell

    def _encode_images(self, name: str, prompt: Prompt, marks: list[int]) -> Prompt:
        if len(marks) > len(prompt.images):
            return self._with_expansion_given(name, prompt, marks)
        inputs: list[EncoderInput] = []
        added = 0
        for mark, (image_name, image) in zip(marks, read_images(name, prompt), strict=True):
            rows, columns = grid = self._grid(image_name, image)
            first, added = mark + added, added + rows * columns - 1
            # Before resizing, so that a prompt's pixels are bounded by the context's length.
            so_far = f"{name}, with {len(inputs) + 1} image(s) expanded,"
            check_length(so_far, len(prompt.token_ids) + added, self.facts)
            inputs.append(self._resize(image, grid, first))
        return _expanded(prompt, marks, inputs)

    def _with_expansion_given(self, name: str, prompt: Prompt, marks: list[int]) -> Prompt:
        """Accept the placeholders if they are exactly each image's run of tokens."""
        inputs, used = [], 0
        for image_name, image in read_images(name, prompt):
            rows, columns = grid = self._grid(image_name, image)
            own, used = marks[used : used + rows * columns], used + rows * columns
            if used > len(marks) or own[-1] - own[0] >= len(own):
                break
            inputs.append(self._resize(image, grid, own[0]))
        if len(inputs) < len(prompt.images) or used < len(marks):
            raise self._miscounted(name, len(prompt.images), len(marks))
        return prompt._replace(encoder_inputs=tuple(inputs))

    def _grid(self, name: str, image: Picture) -> tuple[int, int]:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise InvalidArgumentError(
                f"{name}, at {image.width:,} by {image.height:,}, is over the limit of "
                f"{MAX_ASPECT_RATIO} to 1 between its sides. Crop it or pad it."
            )
        return self.settings.grid(*image.size)

    def _resize(self, image: Picture, grid: tuple[int, int], first: int) -> EncoderInput:
        """The pixels stay bytes, an eighth of the size of the patches. The device cuts those."""
        (rows, columns), settings = grid, self.settings
        size = columns * settings.token_side, rows * settings.token_side
        pixels = np.array(image.resize(size, settings.resample))
        data = {"pixels": pixels, "scale": settings.scale, "shift": settings.shift}
        given = EncoderInput.of(data, rows * columns, first, first + rows * columns)
        return replace(given, columns=columns)


def _expanded(prompt: Prompt, marks: list[int], inputs: list[EncoderInput]) -> Prompt:
    """Repeat each placeholder for its image's length, and move the boundaries after it along."""
    lengths = {mark: given.length for mark, given in zip(marks, inputs, strict=True)}

    def moved(position: int) -> int:
        return position + sum(length - 1 for mark, length in lengths.items() if mark < position)

    token_ids = list(prompt.token_ids)
    for mark in reversed(marks):
        token_ids[mark : mark + 1] *= lengths[mark]
    return prompt._replace(
        token_ids=token_ids,
        encoder_inputs=tuple(inputs),
        boundaries=tuple(map(moved, prompt.boundaries)),
    )
