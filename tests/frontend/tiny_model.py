"""The smallest engine, for tests of what happens to text before and after the model."""

import json
from pathlib import Path

from stateline import LLM, SamplingParams

TINY = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8192,
}
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


def tiny_llm(model, vocab_size=512, **arguments) -> LLM:
    """Start on a model's tokenizer and settings, with TINY in place of its architecture."""
    overrides = TINY | {"vocab_size": vocab_size} | arguments.pop("hf_overrides", {})
    arguments = {"load_format": "dummy", "device": "cpu", "max_num_seqs": 4, **arguments}
    return LLM(model, hf_overrides=overrides, kv_cache_memory_bytes=2**22, **arguments)


def llm_in(folder: Path, config: dict | None = None, **arguments) -> LLM:
    """Make a model of a folder that holds a tokenizer."""
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "mamba2"}))
    return tiny_llm(folder, **arguments)


def encode(llm, text):
    return llm.generate(text, ONE_TOKEN, use_tqdm=False)[0].prompt_token_ids


def render(llm, messages, template=None, **options):
    """Return a chat's result, for its `prompt` and `prompt_token_ids`."""
    (result,) = llm.chat(messages, ONE_TOKEN, use_tqdm=False, chat_template=template, **options)
    return result


def forcing(token_id, **params):
    return SamplingParams(temperature=0, logit_bias={token_id: 100}, **params)


def tokens_that_end(llm, candidates):
    params = [forcing(token_id, max_tokens=2) for token_id in candidates]
    results = llm.generate([{"prompt_token_ids": [1]}] * len(params), params, use_tqdm=False)
    choices = [result.outputs[0] for result in results]
    return {choice.token_ids[0] for choice in choices if choice.finish_reason == "stop"}
