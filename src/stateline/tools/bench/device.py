"""Measures how fast a device moves bytes and multiplies."""

import time
from collections.abc import Callable

import torch

from stateline.tools.bench.roofline import Speeds


def measure_speeds(device_name: str, dtype_name: str) -> Speeds:
    device, dtype = torch.device(device_name), getattr(torch, dtype_name)
    # Large enough to overflow every cache, and to hide the launch and the wait.
    copy_bytes, side, calls = (2**30, 8192, 4) if device.type == "cuda" else (2**28, 1024, 1)
    # Many tries on a GPU, whose first ones are slow if it has just been given memory back.
    tries = 100 if device.type == "cuda" else 5

    def best_seconds(operation: Callable[[], object]) -> float:
        samples = []
        for _ in range(tries):
            _wait_for(device)
            started = time.perf_counter()
            for _ in range(calls):
                operation()
            _wait_for(device)
            samples.append((time.perf_counter() - started) / calls)
        return min(samples)

    source, target = both = torch.ones(2, copy_bytes // 4, dtype=torch.float32, device=device)
    # Decoding mostly reads, which can be faster than reading and writing by turns.
    copy_seconds = min(best_seconds(lambda: target.copy_(source)), best_seconds(both.sum))
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    product_seconds = best_seconds(lambda: torch.mm(left, right.T, out=product))
    return Speeds(2 * copy_bytes / copy_seconds, 2 * side**3 / product_seconds)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
