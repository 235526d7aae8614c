"""Each published config, shrunk but in its own spelling, against transformers' reading of it."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import VOCAB_SIZE, random_prompts, randomise
from tests.engine.parity import assert_matches, make_llm, scored
from tests.oracle import apply_corrections, forward_logprobs

pytestmark = pytest.mark.skipif(
    "STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED"
)

# A config takes those of these keys that it has. Every other key stays as it was published.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    **dict.fromkeys(("head_dim", "kv_channels", "mamba_d_head", "mamba_head_dim"), 16),
    **dict.fromkeys(("mamba_headdim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("num_heads", "mamba_n_heads", "mamba_num_heads", "n_mamba_heads"), 8),
    **dict.fromkeys(("chunk_size", "mamba_chunk_size"), 16),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), 32),
    "moe_intermediate_size": 8,
    "attn_layer_indices": [2],
    "attn_rotary_emb": 8,
    "attention_hidden_size": 128,
    "hybrid_override_pattern": "M-M-M*-M",
}
NAMES = [
    "bamba-9b",
    "falcon-mamba-7b",
    "granite-4.0-h-micro",
    "granite-4.0-h-small",
    "jamba-1.5-mini",
    "mamba-codestral-7b",
    "nemotron-4-340b",
    "nemotron-h-8b",
    "nemotron-mini-4b",
    "nemotron3-8b",
    "qwen3-next-80b",
    "zamba2-1.2b",
    "zamba2-2.7b",
    "zamba2-7b",
]


def shrink(config):
    small = {key: SIZES.get(key, value) for key, value in config.items()}
    if config["model_type"] == "zamba2":
        small["attention_head_dim"] = 32
        # Enough layers for each shared block to be used twice.
        small["num_hidden_layers"] = small["hybrid_layer_ids"][3] + 1
        small["hybrid_layer_ids"] = small["hybrid_layer_ids"][:4]
    for key in small.keys() & {"layer_types", "layers_block_type"}:
        small[key] = small[key][: small["num_hidden_layers"]]
    return small


@pytest.mark.parametrize("name", NAMES)
def test_a_shrunk_config_runs_as_in_transformers(tmp_path, name):
    published = Path(os.environ["STATELINE_SHARED"], "models", name, "config.json")
    text = json.dumps(shrink(json.loads(published.read_text())))
    (tmp_path / "config.json").write_text(text)
    config = AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    oracle = AutoModelForCausalLM.from_config(config, dtype="float32", trust_remote_code=False)
    randomise(oracle)
    oracle.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)  # saving has respelled it

    (result,) = make_llm(tmp_path).generate(random_prompts(40), scored(4), use_tqdm=False)
    assert_matches(partial(forward_logprobs, apply_corrections(oracle).eval()), result)
