"""Each format's perplexity on the two trained hybrids, as docs/quantization.md gives it."""

import os
from pathlib import Path

import pytest

from tests.engine.test_trained_models import perplexity, pytestmark, text  # noqa: F401
from tests.quantization import packing
from tests.quantization.checkpoints import is_matrix
from tests.quantization.packing import FORMATS, Integers, by_pattern, write


def integers(bits, group, symmetric=True):
    scheme = Integers(bits, group, symmetric)
    return scheme.gptq_config(checkpoint_format="gptq_v2"), scheme.gptq_v2


PASSAGES = 4
MIXED = by_pattern(packing.fp8, {"mlp|experts": packing.modelopt_nvfp4})
# How each is written, and its perplexity on Qwen3.5 and on Nemotron-H.
RECORDED = {
    "unquantized": (({}, lambda name, tensor: None), 9.712, 10.326),
    "FP8, a scale for each tensor": (FORMATS["modelopt fp8"][:2], 9.735, 10.353),
    "int8, a scale for each row": (integers(8, None), 9.712, 10.333),
    "int4, groups of 128": (integers(4, 128), 10.100, 10.905),
    "int4, groups of 128, zero points": (integers(4, 128, symmetric=False), 10.031, 10.818),
    "int4, groups of 32, zero points": (integers(4, 32, symmetric=False), 9.939, 10.610),
    "NVFP4": (FORMATS["modelopt nvfp4"][:2], 9.965, 10.716),
    "MXFP4": (FORMATS["compressed mxfp4"][:2], 10.255, 11.034),
    "NVFP4 MLPs and experts, FP8 mixers": ((FORMATS["modelopt nvfp4"][0], MIXED), 9.830, 10.487),
}


@pytest.mark.parametrize("model", ["qwen3.5", "nemotron-h"])
@pytest.mark.parametrize("name", RECORDED)
def test_perplexity(text, tmp_path, name, model):  # noqa: F811
    def chosen(name, tensor):
        return is_matrix(name, tensor) and not name.endswith(("proj_a.weight", "proj_b.weight"))

    (config, pack), *recorded = RECORDED[name]
    source = Path(os.environ["STATELINE_SHARED"], "trained", model)
    folder, _ = write(source, tmp_path, config, lambda n, tensor: pack(n, tensor.float()), chosen)
    measured = perplexity(folder, text, PASSAGES, dtype="float32", device="cpu")
    assert measured == pytest.approx(recorded[model == "nemotron-h"], abs=0.002)
