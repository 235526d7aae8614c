"""An FP8 model's kernels, compiled for GPUs that need not be there. This file is also the child."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest

from tests.kernels.test_compilation import SHARED_MEMORY

SCALES = {"rows": None, "blocks": [128, 128]}
CASES = [*product(SHARED_MEMORY, SCALES, ["bfloat16"]), (90, "rows", "float32")]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "scales", "dtype"), CASES)
def test_every_kernel_compiles_at_start_up_and_fits_in_shared_memory(capability, scales, dtype):
    command = [sys.executable, "-m", __name__, str(capability), scales, dtype]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    names = {kernel["name"] for kernel in kernels}
    assert {"_fp8_gemv", "_fp8_gemm", "_grouped_gemm"} <= names
    assert ("_quantize_rows" in names) == (capability >= 89 and dtype == "bfloat16")
    assert [kernel for kernel in kernels if kernel["late"]] == []
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[capability]] == []


if __name__ == "__main__":
    from tests.kernels import cross_compile

    capability, scales, dtype = sys.argv[1:]
    scheme = {"quant_method": "fp8", "weight_block_size": SCALES[scales]}
    cross_compile.CONFIGS["jamba"] |= {"quantization_config": scheme}
    cross_compile.main(capability, dtype, "jamba")
