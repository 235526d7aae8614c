"""Tiny Qwen3.5 checkpoints that take images, prompts for them, and their oracle."""

import random
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.checkpoints import edit_config
from tests.encoders import IMAGE, picture
from tests.families.delta_net import write_qwen

OPENING, CLOSING = IMAGE - 2, IMAGE - 1
SIDE = 4  # the pixels along a token's side
MOST_TOKENS = 30
PROCESSOR = {
    "size": {"shortest_edge": 2 * SIDE**2, "longest_edge": MOST_TOKENS * SIDE**2},
    "patch_size": 2,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.2, 0.3, 0.25],
}
# As in the 27B, a head's size is no power of two.
TOWER = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_heads": 2,
    "num_position_embeddings": 25,
    "patch_size": 2,
    "out_hidden_size": 64,
}
# The pairs turn with time, height, width, time, height, time, time, time, and all of them notably.
ROPE = {"rope_theta": 20.0, "partial_rotary_factor": 0.5, "mrope_section": [5, 2, 1]}


def write_seeing_qwen(model_type: str, folder: Path, tower: dict | None = None, **changes) -> Path:
    tower = TOWER | (tower or {})
    frames = tower.get("temporal_patch_size", 2)
    Qwen2VLImageProcessorPil(**PROCESSOR, temporal_patch_size=frames).save_pretrained(folder)
    write_qwen(model_type, folder, tower, rope_parameters=dict(ROPE), **changes)
    return edit_config(
        folder, image_token_id=IMAGE, vision_start_token_id=OPENING, vision_end_token_id=CLOSING
    )


def with_images(token_ids: list[int], *images) -> dict:
    return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": list(images)}}


def image_prompts(*lengths: int) -> list[dict]:
    """In turn: text alone, two images, and one that opens the prompt. A lone prompt has two.

    Each has its given length once it is expanded.
    """
    rng, prompts = random.Random(0), []
    for index, length in enumerate(lengths, start=len(lengths) == 1):
        token_ids, images = rng.choices(range(OPENING), k=length), []
        for first in [[], [length // 2 + 1, 1], [0]][index % 3]:
            if (room := min(length // 2 - 1, length - first, MOST_TOKENS)) >= 2:
                rows = rng.randint(1, min(room, 6))
                columns = room // rows
                token_ids[first : first + rows * columns] = [IMAGE]
                size = (SIDE * count + rng.randint(-1, 1) for count in (columns, rows))
                images.insert(0, picture(*size, seed=first))
        prompts.append(with_images(token_ids, *images))
    return prompts


@lru_cache(maxsize=4)
def load_seeing_qwen(folder: Path):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: given[0].where(given[0] >= 0, IMAGE))
    return model, Qwen2VLImageProcessorPil.from_pretrained(folder)


def oracle_inputs(folder: Path, images, token_ids: list[int]) -> dict:
    """A random model may generate the image token. That is text, so it is hidden as -1."""
    tokens = torch.tensor([token_ids])
    if not images:
        return {"input_ids": tokens}
    inputs = dict(load_seeing_qwen(folder)[1](images, return_tensors="pt"))
    marks = tokens == IMAGE
    of_images = marks & (marks.cumsum(1) <= len(inputs["pixel_values"]) // 4)
    return inputs | {
        "input_ids": tokens.masked_fill(marks & ~of_images, -1),
        "mm_token_type_ids": of_images.int(),
    }


@torch.no_grad()
def image_oracle(folder: Path, prompt: dict, token_ids: list[int]) -> Tensor:
    inputs = oracle_inputs(folder, prompt.get("multi_modal_data", {}).get("image"), token_ids)
    return load_seeing_qwen(folder)[0](**inputs, use_cache=False).logits[0].log_softmax(-1)
