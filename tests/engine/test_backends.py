"""Choosing an attention backend. The model suite runs every architecture on each."""

import pytest

from stateline import InvalidArgumentError
from tests.checkpoints import random_prompts
from tests.engine.parity import TORCH, TRITON, assert_matches_oracle, make_llm, scored
from tests.internals import worker_of


def test_two_engines_side_by_side_use_different_backends(checkpoint):
    model = checkpoint("llama")
    engines = [make_llm(model, TRITON, attention_backend=name) for name in ("torch", "triton")]
    assert len({type(worker_of(llm).setup.kernels.attention) for llm in engines}) == 2
    for llm in engines:
        assert_matches_oracle(model, llm.generate(random_prompts(9), scored(2), use_tqdm=False))


@pytest.mark.parametrize(
    ("path", "backend", "reason"),
    [
        (TORCH, "flash_attn", "needs a CUDA GPU"),
        (TORCH, "XFORMERS", "needs a CUDA GPU"),
        (TORCH, "triton", "needs kernels='triton'"),
        pytest.param(TRITON, "FLASH_ATTN", "has no float32", marks=pytest.mark.gpu),
    ],
)
def test_a_backend_that_cannot_run_says_why(checkpoint, path, backend, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        make_llm(checkpoint("llama"), path, attention_backend=backend)
