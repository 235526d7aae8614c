"""The oracle's results in a full arena, in Triton's interpreter, and on real weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints import random_prompts
from tests.engine.parity import (
    CPP,
    FAST_PATHS,
    ON_GPU,
    TRITON,
    assert_matches_oracle,
    make_llm,
    scored,
)
from tests.internals import layout_of
from tests.oracle import apply_corrections, forward_logprobs, oracle_logprobs

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The lighthouse keeper wrote down the weather every morning, even in the years when no ship "
    "came near the island. Fog, he wrote, and on the next day, fog again. " * 3,
    "def greatest_common_divisor(a, b):\n    while b:",
    "Hello",
]


@pytest.mark.parametrize("path", FAST_PATHS[:2])
def test_a_batch_of_hundreds(checkpoint, path):
    """It has graphs, products and sampling of its own."""
    limits = {"max_num_seqs": 300, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 2**27}
    llm, prompts = make_llm(checkpoint("bamba"), path, **limits), random_prompts(*[4, 7, 9] * 100)
    results = llm.generate(prompts, scored(10), use_tqdm=False)
    assert_matches_oracle(checkpoint("bamba"), results[::37])
    unscored = llm.generate(prompts, scored(10, logprobs=None), use_tqdm=False)
    for result, expected in zip(unscored, results, strict=True):
        assert result.outputs[0].token_ids == expected.outputs[0].token_ids


@pytest.mark.gpu
def test_graphs_of_hundreds_agree_with_eager_steps_at_codestrals_width(tmp_path):
    """Only graphs compute the gate on a second stream, and a race needs kernels of full size."""
    (tmp_path / "config.json").write_text('{"model_type": "mamba2", "num_hidden_layers": 2}')
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 2**31}
    prompts, forced = random_prompts(*[3] * 256), scored(12, logit_bias={5: 100})

    def logprobs(**path):
        llm = make_llm(tmp_path, TRITON, load_format="dummy", dtype="bfloat16", **sizes, **path)
        results = llm.generate(prompts, forced, use_tqdm=False)
        return torch.tensor([[at[5].logprob for at in it.outputs[0].logprobs] for it in results])

    replayed, eager = logprobs(), logprobs(enforce_eager=True)
    assert (replayed - eager).abs().max() < 0.1 < eager.std()


@pytest.mark.parametrize("path", FAST_PATHS)
def test_sequences_wait_for_room_for_their_state(checkpoint, path):
    layout = layout_of(make_llm(checkpoint("mamba2")))
    two_states = 2 * layout.state_pages * layout.page_bytes
    llm = make_llm(checkpoint("mamba2"), path, kv_cache_memory_bytes=two_states)
    results = llm.generate(random_prompts(5, 30, 1, 12, 70), scored(10), use_tqdm=False)
    assert llm.facts.max_num_seqs == 2
    assert_matches_oracle(checkpoint("mamba2"), results)


def test_triton_briefly(checkpoint):
    """The whole engine in Triton's interpreter. The model suite's slow tests take the others."""
    llm = make_llm(checkpoint("bamba"), TRITON, max_num_batched_tokens=7)
    results = llm.generate(random_prompts(6, 9), [scored(4), scored(2)], use_tqdm=False)
    assert_matches_oracle(checkpoint("bamba"), results)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("path", FAST_PATHS)
def test_half_precision_errs_at_most_half_again_as_much_as_transformers(checkpoint, path, dtype):
    model, errors = checkpoint("bamba"), []
    llm = make_llm(model, path, dtype=dtype, max_num_batched_tokens=50)
    rounded = apply_corrections(AutoModelForCausalLM.from_pretrained(model, dtype=dtype))
    for result in llm.generate(random_prompts(70, 3), scored(20), use_tqdm=False):
        assert_matches_oracle(model, [result], getattr(torch, dtype))
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]
        exact, theirs = oracle_logprobs(model, tokens), forward_logprobs(rounded, tokens)
        errors += [
            (
                entry.logprob - exact[position, token],
                theirs[position, token] - exact[position, token],
            )
            for position, reported in enumerate(
                result.prompt_logprobs[1:] + result.outputs[0].logprobs
            )
            for token, entry in reported.items()
        ]
    our_error, their_error = torch.tensor(errors).square().mean(0).sqrt()
    print(
        f"RMS {our_error:.4f} and {their_error:.4f}, largest {torch.tensor(errors).abs().amax(0)}"
    )
    assert our_error <= 1.5 * their_error


@pytest.mark.hub
@pytest.mark.parametrize(
    ("path", "budget", "texts", "max_tokens"),
    [
        pytest.param(CPP, 33, TEXTS, 12, id="cpp"),
        pytest.param(
            TRITON, 512, TEXTS[1:], 3, id="triton", marks=[] if ON_GPU else pytest.mark.slow
        ),
    ],
)
def test_smollm2_on_real_text(path, budget, texts, max_tokens):
    arguments = {"max_num_batched_tokens": budget, "kv_cache_memory_bytes": 32 * 2**20}
    llm = make_llm(SMOLLM2, path, skip_tokenizer_init=False, **arguments)
    assert_matches_oracle(SMOLLM2, llm.generate(texts, scored(max_tokens), use_tqdm=False))
