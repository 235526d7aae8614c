"""What the interpreter can't show, checked with no GPU."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest

SHARED_MEMORY = {90: 227 * 1024, 80: 163 * 1024, 89: 99 * 1024}  # the most that a block may have


QUICK, *SLOW = [
    *product(SHARED_MEMORY, ["bfloat16"], ["bamba", "jamba", "qwen3_next", "zamba2"], [0, 4], [""]),
    *product(SHARED_MEMORY, ["bfloat16"], ["bamba", "qwen3_next", "zamba2"], [4], ["8-bit"]),
    *product(SHARED_MEMORY, ["bfloat16"], ["kimi_linear", "lfm3"], [4], ["", "8-bit"]),
    *product([90, 89], ["bfloat16"], ["bamba", "qwen3_next"], [0], ["float32-state"]),
    (90, "bfloat16", "qwen3_5", 0, ""),
    (90, "float32", "bamba", 0, ""),
    (90, "float32", "bamba", 0, "8-bit"),
    (90, "bfloat16", "bamba", 8, ""),
    *product([90, 89], ["bfloat16"], ["bamba", "kimi_linear", "qwen3_next"], [4], ["invariant"]),
    *product([90, 89], ["bfloat16"], ["lfm3", "zamba2"], [4], ["invariant 8-bit"]),
    (90, "float32", "jamba", 0, "invariant"),
]


@pytest.mark.parametrize(
    ("capability", "dtype", "model", "drafts", "memory"),
    [QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_every_kernel_compiles_at_start_up_and_fits_in_shared_memory(
    capability, dtype, model, drafts, memory
):
    compile_and_check(capability, dtype, model, drafts, memory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "model", "rank"), [(90, "qwen3_next", 16), (80, "zamba2", 8), (89, "jamba", 512)]
)
def test_so_do_the_kernels_of_adapters(capability, model, rank):
    assert {"_lora_shrink", "_lora_expand"} <= compile_and_check(
        capability, "bfloat16", model, 0, "", rank
    )


def compile_and_check(capability, *more):
    """Return the names of the kernels."""
    command = [sys.executable, "-m", "tests.kernels.cross_compile", *map(str, [capability, *more])]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    names = {kernel["name"] for kernel in kernels}
    attention = {"attend_single_token", "attend_multi_token"}
    if "invariant" in str(more):
        attention = {"_attend_in_splits"}
    assert {"_sample", *({"_attend_to_latents"} if "kimi_linear" in more else attention)} <= names
    assert [kernel for kernel in kernels if kernel["late"]] == []
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[capability]] == []
    return names
