"""Images that become a prompt's tokens: their pixels, and the expansion of their placeholders."""

from copy import deepcopy
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
    Qwen2VLImageProcessorPil,
    smart_resize,
)

from stateline import ModelLoadError
from stateline.config.engine import EngineConfig
from stateline.config.image_settings import PatchSettings, PatchShape
from stateline.frontend.multimodal.inline import InlineImagePreprocessor
from stateline.frontend.prompts import Prompt
from tests.encoders import picture

MARK, SHAPE = 9, PatchShape(16, 2, 2)
PUBLISHED = {
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
# Halves that round to even, a side below a token's, primes, and the thinnest that is allowed.
AWKWARD = [(1, 1), (16, 48), (80, 112), (31, 33), (1, 200), (400, 2), (257, 255), (641, 97)]


def preprocessor(settings):
    files = SimpleNamespace(config={"image_token_id": MARK}, image_settings=lambda _: settings)
    facts = SimpleNamespace(max_model_len=2**20, max_encoder_inputs=4, vocab_size=10)
    return InlineImagePreprocessor(EngineConfig(""), files, facts)


@pytest.mark.parametrize(
    "settings",
    [
        PUBLISHED,
        {},  # transformers' defaults
        PUBLISHED | {"min_pixels": 1024, "max_pixels": 9000, "resample": 2},
        {"size": {"shortest_edge": 5000, "longest_edge": 5000}, "do_normalize": False},
    ],
)
def test_pixels_equal_those_of_transformers(settings):
    settings = settings | {"patch_size": 16}
    ours, theirs = preprocessor(settings), Qwen2VLImageProcessorPil(**deepcopy(settings))
    for image in (picture(*size) for size in AWKWARD):
        (given,) = ours.preprocess("It", Prompt(None, [MARK], (image,))).encoder_inputs
        expected, data = theirs(image, return_tensors="pt"), given.data
        _, rows, columns = (expected["image_grid_thw"][0] // 2).tolist()
        assert (given.length, given.columns) == (rows * columns, columns)
        # [token's row and column, patch's row and column, colour, frame, pixel's row and column]
        patches = expected["pixel_values"].view(rows, columns, 2, 2, 3, 2, 16, 16)
        pixels = torch.tensor(data["pixels"] * data["scale"] + data["shift"])
        for frame in patches.permute(5, 0, 2, 6, 1, 3, 7, 4):
            np.testing.assert_allclose(pixels, frame.reshape(pixels.shape), atol=1e-6)


@pytest.mark.parametrize(("least", "most"), [(1, 1), (1, 30), (64, 64), (64, 16_384), (500, 520)])
def test_every_size_gets_the_grid_of_transformers_and_is_within_the_bound(least, most):
    areas = {"min_pixels": least * 32**2, "max_pixels": most * 32**2}
    settings = PatchSettings(areas | {"patch_size": 16}, SHAPE, {})
    sides = [*range(1, 50), *range(50, 9000, 83), 200, 9800]
    for width, height in product(sides, sides):
        if max(width, height) <= 200 * min(width, height):
            rows, columns = settings.grid(width, height)
            assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, **areas)
            assert rows * columns <= settings.most_tokens


def test_placeholders_expand_and_boundaries_move_with_their_tokens():
    expand = preprocessor({"patch_size": 16, "min_pixels": 1}).preprocess
    images = picture(96, 32), picture(32, 64)
    prompt = expand("It", Prompt(None, [1, MARK, 2, MARK, 3], images, boundaries=(1, 2, 5)))
    assert prompt.token_ids == [1, MARK, MARK, MARK, 2, MARK, MARK, 3]
    assert prompt.boundaries == (1, 4, 8)
    again = expand("It", Prompt(None, prompt.token_ids, images))
    assert again.token_ids == prompt.token_ids
    for each in (prompt, again):
        assert [(it.first_position, it.length) for it in each.encoder_inputs] == [(1, 3), (5, 2)]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"patch_size": None}, "patch_size"),  # whose default is 14
        ({"merge_size": 1}, "merge_size"),
        ({"temporal_patch_size": 1}, "temporal_patch_size"),
        ({"do_resize": False}, "do_resize"),
        ({"size": {"height": 64, "width": 64}}, "size.shortest_edge"),
        ({"max_pixels": 10}, "max_pixels"),
        ({"image_std": 0}, "image_std"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(changes, key):
    with pytest.raises(ModelLoadError, match=f"preprocessor_config.json, {key}"):
        PatchSettings(PUBLISHED | {"patch_size": 16} | changes, SHAPE, {})
