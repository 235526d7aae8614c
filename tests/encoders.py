"""Tiny Mllama and BART checkpoints, prompts for them, and their oracles."""

import random
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

from tests.checkpoints import COMMON, VOCAB_SIZE, random_prompts, randomise

TILE = 12  # nine patches and a class token, which the tower pads to 16
# In the suite the mark is a token that the head has, so that it has a score to compare.
IMAGE = VOCAB_SIZE - 1
START, FORCED = 2, 0


def _save(model_class, config, folder: Path) -> Path:
    with torch.random.fork_rng(devices=[]):
        model = model_class(config)
    randomise(model)
    model.save_pretrained(folder)
    return folder


def write_mllama(folder: Path, image_token: int = IMAGE) -> Path:
    text = COMMON | {
        "bos_token_id": 0,
        "num_hidden_layers": 4,
        "cross_attention_layers": [1, 3],
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
    }
    vision = {
        "hidden_size": 32,
        "attention_heads": 2,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_global_layers": 2,
        "intermediate_layers_indices": [1, 2],
        "vision_output_dim": 96,
        "image_size": TILE,
        "patch_size": 4,
    }
    transformers.MllamaImageProcessorPil(
        size={"height": TILE, "width": TILE}, image_mean=[0.5, 0.4, 0.3], image_std=[0.2, 0.3, 0.25]
    ).save_pretrained(folder)
    config = transformers.MllamaConfig(
        text_config=text, vision_config=vision, image_token_index=image_token
    )
    return _save(transformers.MllamaForConditionalGeneration, config, folder)


def picture(width: int, height: int, seed: int = 0):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def mllama_prompts(*lengths: int) -> list[dict]:
    """In turn: text alone, many images, and one. A lone prompt has many."""
    rng, prompts = random.Random(0), []
    for index, length in enumerate(lengths, start=len(lengths) == 1):
        token_ids = rng.choices(range(IMAGE), k=length)
        many = {length // 4, length // 4 + 1, length // 2, length - 1}
        marks = [set(), many, {0}][index % 3] & set(range(length))
        for mark in marks:
            token_ids[mark] = IMAGE
        images = [picture(rng.randint(5, 50), rng.randint(5, 30), mark) for mark in marks]
        prompts.append({"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}})
    return prompts


@lru_cache(maxsize=2)
def _load_mllama(folder: Path):
    model = transformers.MllamaForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    # Meta taps the layers' inputs, and transformers their outputs.
    tower = model.model.vision_model
    tower.intermediate_layers_indices = [index - 1 for index in tower.intermediate_layers_indices]
    return model.eval(), transformers.MllamaImageProcessorPil.from_pretrained(folder)


@torch.no_grad()
def mllama_oracle(folder: Path, prompt: dict, token_ids: list[int]) -> Tensor:
    from transformers.models.mllama.processing_mllama import get_cross_attention_token_mask

    model, processor = _load_mllama(folder)
    inputs, hooks = {}, []
    if images := prompt.get("multi_modal_data", {}).get("image"):
        inputs = dict(processor([images], return_tensors="pt"))
        (tile_counts,) = inputs.pop("num_tiles")
        given = prompt["prompt_token_ids"]
        ranges = get_cross_attention_token_mask(given, model.config.image_token_index)
        mask = torch.zeros(1, len(token_ids), len(images), 4)
        for image, (first, end) in enumerate(ranges):
            end = None if end in (-1, len(given)) else end  # the output sees what the end does
            mask[0, first:end, image, : tile_counts[image]] = 1
        inputs["cross_attention_mask"] = mask

        # transformers lets a token that should see no image attend to every tile.
        sees = mask.flatten(2).any(2, keepdim=True)
        hooks = [
            layer.register_forward_hook(lambda _, __, out: (out[0] * sees, *out[1:]))
            for name, layer in model.named_modules()
            if name.endswith(".cross_attn")
        ]
    logits = model(torch.tensor([token_ids]), **inputs, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return logits[0].log_softmax(-1)


def write_bart(folder: Path, **settings) -> Path:
    sizes = {"layers": (2, 2), "attention_heads": (2, 4), "ffn_dim": (48, 96)}
    config = transformers.BartConfig(
        vocab_size=VOCAB_SIZE,
        d_model=64,
        eos_token_id=None,
        forced_eos_token_id=None,
        decoder_start_token_id=START,
        **{f"encoder_{key}": size for key, (size, _) in sizes.items()},
        **{f"decoder_{key}": size for key, (_, size) in sizes.items()},
        **{"scale_embedding": True, **settings},
    )
    _save(transformers.BartForConditionalGeneration, config, folder)
    generation = {"decoder_start_token_id": START, "forced_bos_token_id": FORCED}
    transformers.GenerationConfig(**generation).save_pretrained(folder)
    return folder


def bart_prompts(*lengths: int) -> list[dict]:
    """Every other prompt also gives the decoder a beginning."""
    pairs = zip(random_prompts(*lengths), random_prompts(*lengths, seed=1), strict=True)
    return [
        {"encoder_prompt": source, "decoder_prompt": begun} if index % 2 else source
        for index, (source, begun) in enumerate(pairs)
    ]


@lru_cache(maxsize=2)
def _load_bart(folder: Path):
    model = transformers.BartForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    return model.eval()


@torch.no_grad()
def bart_oracle(folder: Path, prompt: dict, token_ids: list[int]) -> Tensor:
    source = torch.tensor([prompt.get("encoder_prompt", prompt)["prompt_token_ids"]])
    output = _load_bart(folder)(
        source, decoder_input_ids=torch.tensor([token_ids]), use_cache=False
    )
    return output.logits[0].log_softmax(-1)
