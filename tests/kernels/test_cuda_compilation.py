"""The CUDA kernels, compiled for GPUs that need not be there."""

from itertools import product

import pytest
import torch

from stateline.kernels.cuda import packed_gemm, packed_tilings, prefill_attention
from stateline.kernels.cuda.delta_net_layer import LayerVariant
from stateline.kernels.cuda.grouped_gemm import GroupedVariant
from stateline.kernels.cuda.mma_gemv import GemvVariant
from stateline.kernels.cuda.packed_gemm import GemmVariant
from stateline.kernels.cuda.scans import ScanVariant
from stateline.kernels.cuda.small_batch_gemm import MatrixSize, SmallBatchVariant
from stateline.kernels.triton.experts import CROWDED, PIPELINES
from tests.kernels.test_packed_gemm import SCHEMES

POWERS_OF_TWO = [2**power for power in range(15)]
ROWS = (96, 2688, 5120, 8192, 10304, 16480, 34816, 248320)


@pytest.fixture(params=[80, 86, 89, 90, 100, 120])
def capability(request, monkeypatch):
    shared = {80: 163, 90: 227, 100: 227}.get(request.param, 99) * 1024
    monkeypatch.setattr(packed_gemm, "shared_memory", lambda: shared)
    monkeypatch.setattr(packed_tilings, "is_hopper", lambda: request.param == 90)
    return request.param


def dense_tilings(token_counts, row_counts):
    return {packed_tilings.dense_tiling(*size) for size in product(token_counts, row_counts)} - {
        None
    }


def variants():
    grouped = {packed_tilings.grouped_tiling(tokens) for tokens in (1, 16, 64, 128)}
    for index, scheme in enumerate(SCHEMES.values()):
        dtypes = [(torch.bfloat16, torch.float16)[index % 2]] * 2
        for tiling in dense_tilings(POWERS_OF_TWO, ROWS):
            yield GemmVariant(tiling, *scheme, *dtypes).fitted()
        for tiling in grouped:
            yield GemmVariant(tiling, *scheme, *dtypes, True, "silu", True).fitted()


def test_the_warm_up_meets_every_tiling(capability):
    for rows in ROWS:
        assert dense_tilings(range(1, 5000), [rows]) == dense_tilings(POWERS_OF_TWO, [rows])


def test_every_pipeline_fits_in_shared_memory(capability):
    for variant in variants():
        assert variant.shared_bytes <= packed_gemm.shared_memory(), variant


@pytest.fixture
def nvrtc():
    nvrtc = pytest.importorskip("stateline.kernels.cuda.nvrtc")
    try:
        nvrtc.nvrtc.nvrtcVersion()
    except RuntimeError:
        pytest.skip("needs NVRTC: install the nvrtc extra")
    return nvrtc


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", [*PIPELINES.values(), CROWDED])
@pytest.mark.parametrize(
    "kind",
    [
        (torch.bfloat16, 2048, 512, 8, "silu", True, "writes_sorted"),
        (torch.half, 1856, 2688, 1, None, False, "reads_sorted"),
    ],
)
def test_hoppers_grouped_gemm_compiles(nvrtc, pipeline, kind):
    variant = GroupedVariant(pipeline, *(kind if pipeline is CROWDED else kind[:-1]))
    assert variant.shared_bytes <= 227 * 1024
    assert nvrtc.compile_kernel("grouped_gemm", variant.macros(), 90)[:4] == b"\x7fELF"


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        (8192, 16),
        (8160, 4096),
        (2048, 512, "EXPERTS_UP", 8, "gelu", True),
        (8192, 16, "EXPERTS_UP"),
    ],
)
def test_the_mma_gemv_compiles_and_fits(nvrtc, kind):
    variant = GemvVariant(torch.bfloat16, torch.bfloat16, *kind)
    assert variant.shared_bytes <= 227 * 1024
    assert nvrtc.compile_kernel("mma_gemv", variant.macros(), 90)[:4] == b"\x7fELF"


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        (MatrixSize(248320, 32),),
        (MatrixSize(2112, 5632),),
        (MatrixSize(18432, 73728),),
        (MatrixSize(512, 2048), MatrixSize(512, 2048), "EXPERTS_UP", 10, "silu", True),
        (MatrixSize(), MatrixSize(2688, 1856), "EXPERTS_DOWN", 6),
    ],
)
def test_the_small_batch_gemm_compiles_and_fits(nvrtc, kind):
    variant = SmallBatchVariant(torch.bfloat16, torch.bfloat16, *kind)
    assert variant.shared_bytes <= 227 * 1024
    assert nvrtc.compile_kernel("small_batch_gemm", variant.macros(), 90)[:4] == b"\x7fELF"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_tiling_of_attention_compiles_and_fits(nvrtc, dtype):
    for size, tilings in prefill_attention._TILINGS.items():
        for tiling in tilings:
            variant = prefill_attention.AttentionVariant(tiling, 24, 2, size, 16, dtype)
            assert variant.shared_bytes <= 227 * 1024
            assert nvrtc.compile_kernel("prefill_attention", variant.macros(), 90)[:4] == b"\x7fELF"


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.int8), (torch.float16, torch.bfloat16)])
@pytest.mark.parametrize(("name", "value_size"), [("delta_net_scan", 128), ("mamba2_scan", 64)])
def test_hoppers_scans_compile(nvrtc, name, value_size, dtypes):
    variant = ScanVariant(name, *dtypes, (32, 16, 16, 32), (8192,) * 4, value_size, 9, 40, 2**20)
    assert nvrtc.compile_kernel(name, variant.macros(), 90)[:4] == b"\x7fELF"


@pytest.mark.slow
@pytest.mark.parametrize("in_registers", [True, False])
@pytest.mark.parametrize(("dtype", "ring"), [(torch.bfloat16, 9), (torch.float16, 17)])
def test_hoppers_delta_net_layer_compiles(nvrtc, dtype, ring, in_registers):
    variant = LayerVariant(
        dtype, (12352,) * 4, 32, 16, 4, 4, ring, 1, "silu", 40, 2**20, in_registers
    )
    assert nvrtc.compile_kernel("delta_net_layer", variant.macros(), 90)[:4] == b"\x7fELF"


@pytest.mark.slow
def test_every_variant_compiles(nvrtc, capability):
    for variant in variants():
        assert nvrtc.compile_kernel("packed_gemm", variant.macros(), capability)[:4] == b"\x7fELF"
