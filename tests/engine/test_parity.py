"""The oracle's results in a full arena, in Triton's interpreter, and on real weights."""

import pytest

from tests.checkpoints import KINDS, random_prompts
from tests.engine.parity import (
    FAST_PATHS,
    ON_GPU,
    TORCH,
    TRITON,
    assert_matches_oracle,
    engine_of,
    make_llm,
    scored,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The lighthouse keeper wrote down the weather every morning, even in the years when no ship "
    "came near the island. Fog, he wrote, and on the next day, fog again. " * 3,
    "def greatest_common_divisor(a, b):\n    while b:",
    "Hello",
]


@pytest.mark.parametrize("budget", [7, 512])
@pytest.mark.parametrize("kind", ["llama", "bamba"])
@pytest.mark.parametrize("path", FAST_PATHS)
def test_preemption(checkpoint, path, kind, budget):
    layout = engine_of(make_llm(checkpoint(kind))).worker.layout
    pages = 3 * layout.sequence_pages(1) + 2
    llm = make_llm(
        checkpoint(kind),
        path,
        max_num_batched_tokens=budget,
        kv_cache_memory_bytes=pages * layout.page_bytes,
    )
    params = [scored(3 * layout.page_tokens, temperature=1, seed=seed) for seed in range(4)]
    prompts = random_prompts(10, 3, 14, 5)

    results = llm.generate(prompts, params, use_tqdm=False)

    stats = engine_of(llm).stats()
    assert stats.preemptions > 0 and stats.arena_usage == 0
    assert_matches_oracle(checkpoint(kind), results)
    undisturbed = make_llm(checkpoint(kind)).generate(prompts, params, use_tqdm=False)
    for result, expected in zip(results, undisturbed, strict=True):
        assert result.outputs[0].token_ids == expected.outputs[0].token_ids


@pytest.mark.parametrize("path", FAST_PATHS)
def test_sequences_wait_for_room_for_their_state(checkpoint, path):
    layout = engine_of(make_llm(checkpoint("mamba2"))).worker.layout
    two_states = 2 * layout.state_pages * layout.page_bytes
    llm = make_llm(checkpoint("mamba2"), path, kv_cache_memory_bytes=two_states)
    results = llm.generate(random_prompts(5, 30, 1, 12, 70), scored(10), use_tqdm=False)
    assert engine_of(llm).facts.max_num_seqs == 2
    assert_matches_oracle(checkpoint("mamba2"), results)


@pytest.mark.parametrize("kind", KINDS)
def test_triton_briefly(checkpoint, kind):
    """The whole engine in Triton's interpreter, where there is no GPU."""
    llm = make_llm(checkpoint(kind), TRITON, max_num_batched_tokens=7)
    results = llm.generate(random_prompts(6, 9), [scored(4), scored(2)], use_tqdm=False)
    assert_matches_oracle(checkpoint(kind), results)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("path", FAST_PATHS)
def test_half_precision_is_right_to_rounding(checkpoint, path, dtype):
    llm = make_llm(checkpoint("bamba"), path, dtype=dtype, max_num_batched_tokens=50)
    results = llm.generate(random_prompts(70, 3), scored(20), use_tqdm=False)
    # Logits have a spread of one; bfloat16 keeps 8 bits of each activation, and float16 keeps 11.
    assert_matches_oracle(checkpoint("bamba"), results, 2**-3 if dtype == "bfloat16" else 2**-6)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("path", "budget", "texts", "max_tokens"),
    [
        pytest.param(TORCH, 33, TEXTS, 12, id="torch"),
        pytest.param(
            TRITON, 512, TEXTS[1:], 3, id="triton", marks=[] if ON_GPU else pytest.mark.slow
        ),
    ],
)
def test_smollm2_on_real_text(path, budget, texts, max_tokens):
    arguments = {"max_num_batched_tokens": budget, "kv_cache_memory_bytes": 32 * 2**20}
    llm = make_llm(SMOLLM2, path, skip_tokenizer_init=False, **arguments)
    assert_matches_oracle(SMOLLM2, llm.generate(texts, scored(max_tokens), use_tqdm=False))
