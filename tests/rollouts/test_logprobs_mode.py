"""Each `logprobs_mode`, against transformers' logits and its logits processors."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from stateline import SamplingParams
from stateline.cli import main
from tests.checkpoints import random_prompts
from tests.engine.parity import FAST_PATHS, draft_model, make_llm
from tests.oracle import load_oracle

# In the order that they apply in.
PROCESSORS = {
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "min_p": MinPLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
}
OPTIONS = [
    {"temperature": 0.7},
    {"temperature": 0, "top_k": 5, "repetition_penalty": 1.3},
    {"temperature": 1.3, "top_k": 7},
    {"temperature": 0.7, "top_p": 0.6},
    {"temperature": 0.9, "min_p": 0.1},
    {"temperature": 0.8, "min_p": 0.02, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.2},
    {"temperature": 0.5, "top_k": 1},
]


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return load_oracle(checkpoint("llama")).requires_grad_(False)


def processed(logits, before, options):
    for name, processor in PROCESSORS.items():
        if options.get(name) and (options["temperature"] or name == "repetition_penalty"):
            logits = processor(options[name])(torch.tensor([before]), logits[None])[0]
    return logits


@pytest.mark.parametrize("path", FAST_PATHS)
@pytest.mark.parametrize(
    ("mode", "speculates"),
    [
        ("raw_logprobs", False),
        ("raw_logits", False),
        ("processed_logits", False),
        ("processed_logprobs", False),
        ("processed_logprobs", True),
    ],
)
def test_each_mode_reports_its_values(checkpoint, oracle, path, mode, speculates):
    drafts = draft_model(checkpoint("llama")) if speculates else None
    llm = make_llm(checkpoint("llama"), path, logprobs_mode=mode, speculative_config=drafts)
    asked = {"max_tokens": 5, "seed": 0, "logprobs": -1, "prompt_logprobs": -1}
    params = [SamplingParams(**asked, **options) for options in OPTIONS]
    results = llm.generate(random_prompts(*[4] * len(OPTIONS)), params, use_tqdm=False)

    for options, result in zip(OPTIONS, results, strict=True):
        (choice,) = result.outputs
        token_ids = result.prompt_token_ids + choice.token_ids
        logits = oracle(torch.tensor([token_ids])).logits[0]
        for length, entries in enumerate([*result.prompt_logprobs[1:], *choice.logprobs], 1):
            expected = logits[length - 1]
            if mode.startswith("processed") and length >= len(result.prompt_token_ids):
                expected = processed(expected, token_ids[:length], options)
            if mode.endswith("logprobs"):
                expected = expected.log_softmax(0)
            ours = torch.tensor([entries[token].logprob for token in sorted(entries)])
            torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0, msg=str(options))


def test_verify_refuses_another_mode(checkpoint, capsys):
    with pytest.raises(SystemExit):
        main(["verify", str(checkpoint("llama")), "--logprobs-mode", "raw_logits"])
    assert "logprobs_mode can't be 'raw_logits'" in capsys.readouterr().err
