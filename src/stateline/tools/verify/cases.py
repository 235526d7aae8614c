"""The prompts that are compared: the user's, and built-in ones that fit any model."""

import random
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stateline.errors import ContextLengthError
from stateline.frontend.preprocess import EncoderDecoderPreprocessor, PromptPreprocessor
from stateline.frontend.prompts import Prompt
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.tools.verify.probe import Case

# One token alone, and then lengths on either side of a ring, a page and the scan's chunks.
LENGTHS = (1, 11, 43, 70, 150)

# Each repeats itself somewhat, so that drafts are found in it.
_TEXTS = (
    "The",
    "One, two, three, four. One, two, three, four. One, two, three,",
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)\n\n\ndef variance(values):\n    centre = mean(values)\n",
    "Question: A baker has 12 trays with 8 rolls on each, and sells 50 rolls. How many are left?\n"
    "Answer: 12 * 8 = 96, and 96 - 50 = 46.\nQuestion: A baker has 9 trays with 7 rolls on each, "
    "and sells 20 rolls. How many are left?\nAnswer:",
    "The river leaves the hills at a mill that has stood idle for sixty years. Below the mill it "
    "slows, and wanders through water meadows where cattle graze in summer and geese gather in "
    "winter. Three villages stand along its left bank, each with a stone bridge and a church. The "
    "first village sells cheese, the second builds boats, and the third is known only for the "
    "flood of 1953, when the water rose to the sills of the school. Beyond the third village the "
    "river turns brackish, and twice a day the tide pushes it backwards. Pilots say that the "
    "channel never lies in the same place for two years together, so they mark it each spring "
    "with willow poles. A traveller who follows the river from the mill to the sea will pass",
)


def make_cases(
    own: Sequence[Prompt],
    images: Sequence[object],
    preprocessor: PromptPreprocessor,
    tokenizer: Tokenizer | None,
    max_tokens: int,
) -> list[Case]:
    """Return the user's prompts and then the built-in ones, preprocessed for the model.

    The `images` go into each of the user's prompts, or into a built-in one if there are none.
    """
    limit = preprocessor.facts.max_model_len
    built_in = _built_in(preprocessor, tokenizer, longest=limit // 2 if limit else max(LENGTHS))
    if images:
        own = [preprocessor.with_images(prompt, tuple(images)) for prompt in own or built_in[-1:]]
    elif preprocessor.image_token_id is not None and preprocessor.facts.max_encoder_inputs:
        for index, picture, at in (2, _picture(300, 700), 0), (3, _picture(90, 60), 5):
            with_picture = preprocessor.with_images(built_in[index], (picture,), at)
            with suppress(ContextLengthError):  # an inline image's tokens may not fit
                preprocessor.preprocess("A built-in prompt", with_picture)
                built_in[index] = with_picture
    elif isinstance(preprocessor, EncoderDecoderPreprocessor):
        # A decoder that starts from nothing has no prompt to chunk or to reuse.
        source = built_in[-1]
        first_half = source.token_ids[: len(source.token_ids) // 2]
        built_in[-1] = Prompt(None, first_half, encoder_prompt=source)

    cases = []
    for index, given in enumerate([*own, *built_in]):
        prompt = preprocessor.preprocess(f"Prompt {index}", given)._replace(images=given.images)
        # Outputs of different lengths end at different steps, so that a batch keeps changing.
        length = max(max_tokens - index % len(LENGTHS), 1)
        cases.append(Case(prompt, min(length, limit - len(prompt.token_ids)) if limit else length))
    return cases


def _built_in(
    preprocessor: PromptPreprocessor, tokenizer: Tokenizer | None, longest: int
) -> list[Prompt]:
    vocabulary, rng, prompts = range(preprocessor.facts.vocab_size), random.Random(0), []
    for text, length in zip(_TEXTS, LENGTHS, strict=True):
        if tokenizer:
            token_ids = tokenizer.encode(text, add_special_tokens=True)
        else:
            token_ids = rng.choices(vocabulary, k=length)
        usable = [
            each for each in token_ids if each in vocabulary and each != preprocessor.image_token_id
        ]
        prompts.append(Prompt(None, usable[: min(length, longest)] or [0]))
    return prompts


def _picture(height: int, width: int) -> np.ndarray:
    """Return a test image, with ripples in another direction for each colour."""
    rows, columns = np.mgrid[:height, :width]
    waves = np.stack([rows / 9, columns / 14, (rows + columns) / 31], axis=2)
    return (127.5 + 127 * np.sin(waves)).astype(np.uint8)
