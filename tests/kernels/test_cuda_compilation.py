"""The CUDA kernels, compiled for GPUs that need not be there."""

from itertools import product

import pytest
import torch

from stateline.kernels.cuda import packed_gemm, packed_tilings
from stateline.kernels.cuda.packed_gemm import GemmVariant
from tests.kernels.test_compilation import SHARED_MEMORY
from tests.kernels.test_packed_gemm import SCHEMES

ROWS = (96, 2688, 5120, 10304, 16480, 34816, 248320)


@pytest.fixture(params=[80, 86, 89, 90, 100, 120])
def capability(request, monkeypatch):
    shared = {80: 163, 90: 227, 100: 227}.get(request.param, 99) * 1024
    assert shared == SHARED_MEMORY.get(request.param, shared)
    monkeypatch.setattr(packed_gemm, "shared_memory", lambda: shared)
    monkeypatch.setattr(packed_tilings, "is_hopper", lambda: request.param == 90)
    return request.param


def dense_tilings(token_counts):
    tilings = {packed_tilings.dense_tiling(*size) for size in product(token_counts, ROWS)}
    return tilings - {None}


def variants():
    grouped = {packed_tilings.grouped_tiling(tokens) for tokens in (1, 16, 64, 128)}
    for index, scheme in enumerate(SCHEMES.values()):
        dtypes = [(torch.bfloat16, torch.float16)[index % 2]] * 2
        for tiling in dense_tilings(2**power for power in range(15)):
            yield GemmVariant(tiling, *scheme, *dtypes)
        for tiling in grouped:
            yield GemmVariant(tiling, *scheme, *dtypes, True, "silu", True)


def test_the_warm_up_meets_every_tiling(capability):
    for rows, tokens in product(ROWS, range(1, 1100)):
        nearest = 1 << (tokens - 1).bit_length()
        tilings = [packed_tilings.dense_tiling(count, rows) for count in (tokens, nearest)]
        assert tilings[0] == tilings[1]


def test_every_pipeline_fits_in_shared_memory(capability):
    for variant in variants():
        stages, shared_bytes = variant.pipeline()
        assert stages >= 2 + variant.tiling.wgmma, variant
        assert shared_bytes <= packed_gemm.shared_memory(), variant


@pytest.mark.slow
def test_every_variant_compiles(capability):
    nvrtc = pytest.importorskip("stateline.kernels.cuda.nvrtc")
    try:
        nvrtc.nvrtc.nvrtcVersion()
    except RuntimeError:
        pytest.skip("needs NVRTC: install the nvrtc extra")
    for variant in variants():
        assert nvrtc.compile_kernel("packed_gemm", variant.macros(), capability)[:4] == b"\x7fELF"
