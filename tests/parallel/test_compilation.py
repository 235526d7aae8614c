"""A rank's kernels, compiled for GPUs that need not be present. This file is also the child."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from stateline.distributed import Group, Ranks
from tests.kernels.test_compilation import SHARED_MEMORY


class Alike(Group):
    """The other ranks always have what this one has."""

    def all_reduce(self, x):
        return x

    def all_gather(self, x):
        return torch.cat([x] * self.size, dim=-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "model", "split"),
    [
        *((capability, "bamba", "tp") for capability in SHARED_MEMORY),
        *((90, "jamba", "tp"), (90, "qwen3_next", "tp"), (90, "qwen3_next", "ep")),
    ],
)
def test_a_ranks_kernels_compile_at_start_up(capability, model, split):
    command = [sys.executable, "-m", __name__, split, str(capability), "bfloat16", model]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    if model == "bamba":  # its one group spans the ranks: the sums of squares, and then the norm
        assert [kernel["name"] for kernel in kernels].count("_gated_rms_norm") == 2
    assert [kernel for kernel in kernels if kernel["late"]] == []
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[capability]] == []


if __name__ == "__main__":
    from tests.kernels import cross_compile

    split = {"ranks": Ranks(Alike(3, 4)), "expert_parallel": sys.argv[1] == "ep"}
    cross_compile.build_model = partial(cross_compile.build_model, **split)
    cross_compile.main(*sys.argv[2:])
