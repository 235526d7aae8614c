"""TRL's own GRPOTrainer, with Stateline standing in for vLLM."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "grpo.py"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED"),
    pytest.mark.skipif(not find_spec("trl"), reason="needs the extra 'trl'"),
]


@pytest.mark.parametrize(("name", "flags"), [("qwen3.5", []), ("nemotron-h", ["--no-sleep"])])
def test_the_reward_rises_and_the_engine_follows_each_update(name, flags):
    model = Path(os.environ["STATELINE_SHARED"], "trained", name)
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # on a GPU the engine would be in bfloat16
    printed = subprocess.check_output([sys.executable, SCRIPT, model, *flags], env=on_cpu)
    steps = json.loads(printed.splitlines()[-1])
    rewards = [step["reward"] for step in steps]
    assert len(steps) == 20 and mean(rewards[-5:]) > mean(rewards[:5]) + 0.1
    assert max(step["error"] for step in steps) < 1e-3
