"""Each family generates on the GPU at a published size, with random weights."""

import json
import math
import os
from pathlib import Path

import pytest
from PIL import Image

from stateline import LLM
from tests.checkpoints import random_prompts
from tests.engine.parity import scored

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED"),
]

# Folders, and the layers kept of those too big to share a card. Each cut keeps an attention layer.
LAYERS = {
    "llama-3.2-11b-vision-instruct": None,
    "zamba2-1.2b": None,
    "zamba2-7b": 12,
    "minitron-4b": None,
    "minimind-hybrid": None,
    "falcon-mamba-7b": None,
    "jamba-1.5-mini": 5,
    "nemotron-h-8b": None,
    "granite-4.0-h-micro": None,
    "granite-4.0-h-small": 6,
    "qwen3.5-0.8b": None,
    "qwen3.5-27b": 4,
    "qwen3.5-35b-a3b": 4,
    "qwen3-next-80b": 4,
}
# The sizes of Qwen3-0.6B, mamba-130m and bart-large, where they differ from transformers' defaults.
OTHERS = {
    "qwen3": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "mamba": {"num_hidden_layers": 24},
    "bart": {},
    # The defaults of their classes. Mistral's window is cut, so that the prompt outgrows it.
    "falcon_h1": {},
    "kimi_linear": {"num_hidden_layers": 14},  # half its depth
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention"] * 8},
    "lfm3": {},
    "mistral": {"sliding_window": 128},
    "olmo_hybrid": {"rope_parameters": None},
    "qwen2": {},
    "qwen3_moe": {},
}


@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_decoding_agrees_with_prefill(name, tmp_path):
    """The two use different kernels, so each checks the other."""
    folder = Path(os.environ["STATELINE_SHARED"]) / "models" / name
    if name in OTHERS:
        folder = tmp_path
        (folder / "config.json").write_text(json.dumps({"model_type": name, **OTHERS[name]}))
    llm = LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        hf_overrides={"num_hidden_layers": LAYERS[name]} if LAYERS.get(name) else {},
        max_num_seqs=4,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=2**31,
        max_model_len=1024,
    )
    prompts = random_prompts(300, 7)
    if llm.image_token_id is not None:
        prompts[0]["prompt_token_ids"][0] = llm.image_token_id
        prompts[0]["multi_modal_data"] = {"image": Image.effect_noise((900, 700), 60)}

    results = llm.generate(prompts, scored(24, temperature=1, seed=0), use_tqdm=False)

    differences = []
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        whole = {"prompt_token_ids": [*result.prompt_token_ids, *output.token_ids]}
        again = (
            {"encoder_prompt": prompt, "decoder_prompt": whole}
            if name == "bart"
            else prompt | whole
        )
        scores = llm.generate(again, scored(1), use_tqdm=False)[0].prompt_logprobs[-24:]
        for token, decoded, prefilled in zip(
            output.token_ids, output.logprobs, scores, strict=True
        ):
            differences.append(abs(decoded[token].logprob - prefilled[token].logprob))
    mean = sum(differences) / len(differences)
    print(f"{name}: mean difference {mean:.4f}")
    assert math.isfinite(mean) and mean < 0.25  # logits have a spread of one
