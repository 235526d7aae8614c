"""On a GPU, a small batch decodes through fused kernels and second streams that no prompt takes."""

import json

import pytest
import torch

from stateline import LLM, SamplingParams

WIDTHS = {
    "vocab_size": 20000,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 6,
}
LAYERS = {
    "qwen3_next": {
        "num_hidden_layers": 3,
        "full_attention_interval": 3,
        "num_experts": 32,
        "shared_expert_intermediate_size": 256,
        "mamba_ssm_dtype": "float32",
    },
    "nemotron_h": {
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "ME*EM-",
        "intermediate_size": 2048,
        "mamba_num_heads": 32,
        "n_routed_experts": 32,
        "moe_shared_expert_intermediate_size": 512,
    },
}
ENGINE = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
LIMITS = {"max_num_seqs": 4, "max_model_len": 64, "max_num_batched_tokens": 64}
PROMPT_TOKENS, NEW_TOKENS = 5, 40


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", LAYERS)
def test_decoding_agrees_with_scoring_the_same_tokens_as_a_prompt(model_type, tmp_path):
    config = {"model_type": model_type, **WIDTHS, **LAYERS[model_type]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = LLM(tmp_path, **ENGINE, **LIMITS, kv_cache_memory_bytes=2**28)

    def generate(prompts, **params):
        prompts = [{"prompt_token_ids": tokens} for tokens in prompts]
        return llm.generate(prompts, SamplingParams(seed=0, **params), use_tqdm=False)

    for batch in (1, 3):
        prompts = torch.arange(batch * PROMPT_TOKENS).view(batch, -1).tolist()
        for result in generate(prompts, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0):
            output = result.outputs[0]
            tokens = [*result.prompt_token_ids, *output.token_ids]
            (scored,) = generate([tokens], max_tokens=1, prompt_logprobs=0)
            places = output.token_ids, output.logprobs, scored.prompt_logprobs[PROMPT_TOKENS:]
            errors = [a[it].logprob - b[it].logprob for it, a, b in zip(*places, strict=True)]
            # The median, since rounding sometimes changes a token's experts.
            assert torch.tensor(errors).abs().median() < 0.05
