"""Checkpoints that the publishers' own packages write give what those packages unpack."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.engine.parity import assert_matches_oracle, make_llm, scored
from tests.internals import worker_of
from tests.parallel.comparison import PROMPTS
from tests.quantization.checkpoints import held_bytes
from tests.quantization.publishers import SCHEMES

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED"),
]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @cache
    def write(package, model):
        if not find_spec(package):
            pytest.skip("needs the extra `publishers`")
        source = Path(os.environ["STATELINE_SHARED"], "trained", model)
        folder = tmp_path_factory.mktemp(package)
        command = [sys.executable, "-m", "tests.quantization.publishers", package, source, folder]
        subprocess.run(command, env=os.environ | OFFLINE, cwd=Path(__file__).parents[2], check=True)
        return folder

    return write


@pytest.mark.parametrize("model", ["qwen3.5", "nemotron-h"])
@pytest.mark.parametrize(
    ("package", "scheme"), [(package, scheme) for package in SCHEMES for scheme in SCHEMES[package]]
)
def test_a_publishers_checkpoint(published, split_llm, package, scheme, model):
    folder = published(package, model) / scheme
    arguments = {"max_model_len": 64, "kv_cache_memory_bytes": 2**25}
    llm = make_llm(folder / "packed", **arguments)
    assert held_bytes(worker_of(llm).model) == pytest.approx(llm.facts.weight_bytes, rel=0.002)
    for engine in (llm, split_llm(folder / "packed", **arguments)):
        results = engine.generate(PROMPTS[1:], scored(3), use_tqdm=False)
        assert_matches_oracle(folder / "twin", results, 1e-3)
