"""Times the 4-bit GEMMs beside our bfloat16 ones and vLLM's Machete, in microseconds.

    python benchmarks/packed_gemm.py [--vllm-ops vllm/_C_stable_libtorch.abi3.so]

The shapes are Qwen3.5-27B's. Each figure is from a CUDA graph that takes several matrices in turn,
so that none is in the L2 cache.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer

from stateline.kernels.interface.packed import Encoding, PackedMatrix
from stateline.kernels.triton import gemm, packed

SHAPES = [(34816, 5120), (5120, 17408), (16480, 5120), (5120, 6144)]
TOKENS = [1, 16, 32, 64, 128, 256, 1024, 16384]
GROUP_SIZES = {"int4": 128, "fp4": 16}
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50  # vLLM's id for 4 bits with a zero point of 8
BF16 = torch.bfloat16

Gemm = Callable[[torch.Tensor], torch.Tensor]


def plain(rows: int, width: int) -> Gemm:
    return partial(gemm.linear, weight=torch.randn(rows, width, dtype=BF16) / 50, bias=None)


def ours(encoding: Encoding, rows: int, width: int) -> Gemm:
    codes = torch.randint(256, (rows, width // 2), dtype=torch.uint8)
    scales = torch.rand(rows, width // GROUP_SIZES[encoding])
    scales = (190 + 50 * scales).byte() if encoding == "fp4" else scales.to(BF16)
    row_scales = torch.rand(rows) / 1000
    matrix = PackedMatrix(encoding, GROUP_SIZES[encoding], codes, scales, None, row_scales)
    return partial(packed.linear, matrix=matrix, bias=None, dtype=BF16)


def machete(rows: int, width: int) -> Gemm:
    rows -= rows % 128  # it takes only whole tiles
    codes = torch.randint(256, (rows, width // 2), dtype=torch.uint8).view(torch.int32)
    codes = torch.ops._C.machete_prepack_B(codes.T, BF16, UINT4B8, BF16)
    scales = torch.rand(width // 128, rows, dtype=BF16) / 100
    options = UINT4B8, None, scales, None, 128, None, None, None
    return lambda x: torch.ops._C.machete_mm(x, codes, *options)


def microseconds(gemms: list[Gemm], x: torch.Tensor) -> float:
    gemms[0](x)
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(True) for _ in range(2))
    with torch.cuda.graph(graph):
        for multiply in gemms:
            multiply(x)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / len(gemms)


def main(vllm_ops: Path | None = None) -> None:
    torch.set_default_device("cuda")
    makers = {"bfloat16": plain, "int4": partial(ours, "int4"), "nvfp4": partial(ours, "fp4")}
    if vllm_ops:
        torch.ops.load_library(vllm_ops)
        makers["machete"] = machete
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print(f"{'shape':>12}{'tokens':>8}", *(f"{name:>9}" for name in makers))
    for rows, width in SHAPES:
        copies = [[make(rows, width) for _ in range(16)] for make in makers.values()]
        for tokens in TOKENS:
            x, count = torch.randn(tokens, width, dtype=BF16), 16 if tokens <= 1024 else 3
            times = (microseconds(gemms[:count], x) for gemms in copies)
            print(f"{rows:>6}x{width:<5}{tokens:>8}", *(f"{each:9.1f}" for each in times))


if __name__ == "__main__":
    typer.run(main)
