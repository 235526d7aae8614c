"""Published shapes on the GPU, with random weights. The folder is given by STATELINE_SHARED."""

import gc
import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stateline import LLM
from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.loading.loader import load_weights
from stateline.models import build_model
from tests.engine.parity import scored
from tests.oracle import apply_corrections, forward_logprobs

SHARED = Path(os.environ.get("STATELINE_SHARED", ""))
TOKENIZER = os.environ.get("STATELINE_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
DUMMY = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED"),
]


def real_text(vocab_size):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    rows = map(json.loads, (SHARED / "data/gsm8k_train_200.jsonl").read_text().splitlines())
    tokens = tokenizer.encode("\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows))
    tokens = [token % vocab_size for token in tokens]
    return [{"prompt_token_ids": tokens[first : first + 381]} for first in (0, 1000, 2000)]


def run_ours(folder):
    gc.collect()  # the models of an earlier test have reference cycles
    llm = LLM(folder, **DUMMY, max_num_seqs=4, max_num_batched_tokens=500)
    params = scored(128, temperature=1, seed=0, logprobs=8, prompt_logprobs=8)
    return llm.generate(real_text(llm.facts.vocab_size), params, use_tqdm=False)


def dummy_checkpoint(folder):
    """The same random weights again, as a checkpoint would hold them."""
    files = ModelFiles.open(str(folder))
    model, stored = build_model(files.config, {}), {}
    for weight in weights_of(model.decoder):
        weight.arrange = None
    load_weights(model, files, "dummy", torch.device("cuda"), torch.bfloat16)
    for weight in weights_of(model.decoder):
        parts = weight.data.cpu().split(list(weight.segments.values()))
        stored.update(zip(weight.segments, parts, strict=True))
    return stored


def transformers_logprobs(folder, stored, dtype, results):
    gc.collect()
    config = AutoConfig.from_pretrained(folder)
    config.chunk_size = config.mamba_chunk_size = 64  # its scan needs gigabytes at 256
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.load_state_dict(stored)
    apply_corrections(model).eval()
    sequences = ([*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results)
    return torch.stack([forward_logprobs(model, tokens[:-1]).cpu() for tokens in sequences])


@pytest.mark.parametrize("name", ["mamba-codestral-7b", "bamba-9b"])
def test_bfloat16_error_is_at_most_half_again_that_of_transformers(name):
    folder = SHARED / "models" / name
    results, stored = run_ours(folder), dummy_checkpoint(folder)
    exact = transformers_logprobs(folder, stored, torch.float32, results)
    theirs = transformers_logprobs(folder, stored, torch.bfloat16, results)

    entries = [
        (index, position, token, entry.logprob)
        for index, result in enumerate(results)
        for position, reported in enumerate(result.prompt_logprobs[1:] + result.outputs[0].logprobs)
        for token, entry in reported.items()
    ]
    *place, ours = (torch.tensor(column) for column in zip(*entries, strict=True))
    errors = torch.stack((ours, theirs[tuple(place)])) - exact[tuple(place)]
    decoded = place[1] >= len(results[0].prompt_token_ids)
    for phase, chosen in (("prefill", ~decoded), ("decode", decoded)):
        our_error, their_error = errors[:, chosen].square().mean(1).sqrt().tolist()
        print(f"{name} {phase}: RMS error {our_error:.4f}, and {their_error:.4f} in transformers")
        assert our_error <= 1.5 * their_error
