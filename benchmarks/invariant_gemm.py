"""Times the batch-invariant GEMM beside the default one, in microseconds, and compares its bits.

    python benchmarks/invariant_gemm.py [--tokens 1,64,256,16384] [--shapes 4096x8192,...]

A shape is rows x depth. The default ones are Codestral's, Bamba's and Qwen3.5-35B-A3B's.
"""

import argparse
from functools import partial
from timeit import timeit

import torch
from triton.testing import do_bench_cudagraph

from stateline.worker.startup.device import make_kernels

SHAPES = "18560x4096,4096x8192,28672x4096,4096x14336,12352x2048,2048x4096,1024x2048,256x2048"
COPIES = 4  # of the weight, so that a large one isn't found in L2


def microseconds(linear, x, weights):
    def run():
        for weight in weights:
            linear(x, weight, None)

    ms = do_bench_cudagraph(run, rep=2) if x.is_cuda else 1e3 * timeit(run, number=1)
    return 1e3 * ms / len(weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,64,256,16384")
    parser.add_argument("--shapes", default=SHAPES)
    options = parser.parse_args()
    device, backend = ("cuda", "triton") if torch.cuda.is_available() else ("cpu", "cpp")
    default, invariant = (make_kernels(backend, mode).linear for mode in (False, True))
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    print("shape tokens default invariant same_bits")
    for shape in options.shapes.split(","):
        rows, depth = map(int, shape.split("x"))
        weights, first = randn(COPIES, rows, depth).unbind(), randn(1, depth)
        alone = invariant(first, weights[0], None)
        for tokens in map(int, options.tokens.split(",")):
            x = torch.cat((first, randn(tokens - 1, depth)))
            same = torch.equal(invariant(x, weights[0], None)[:1], alone)
            times = (f"{microseconds(it, x, weights):.1f}" for it in (default, invariant))
            print(shape, tokens, *times, same, flush=True)


if __name__ == "__main__":
    main()
