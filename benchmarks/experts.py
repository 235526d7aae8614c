"""Times a layer's routed experts, with the kernels that are chosen and with the portable ones.

    python benchmarks/experts.py

A figure includes the routing and the weighted sum. It is from a CUDA graph that takes several
layers in turn, so that no weight is in the L2 cache.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import typer

from stateline.kernels.interface.experts import ExpertWeights, Routing
from stateline.kernels.triton.experts import ExpertsPlan, plan_experts, run_plan


class Shape(NamedTuple):
    width: int
    inner: int
    count: int
    routing: Routing
    gated: bool


SHAPES = {
    "Nemotron-3-Nano": Shape(2688, 1856, 128, Routing(6, True, "sigmoid", 2.5), gated=False),
    "Qwen3.5-35B-A3B": Shape(2048, 512, 256, Routing(8, True), gated=True),
}
TOKENS = [1, 4, 16, 64, 256, 1024, 4096, 16384]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, shape[-1] ** -0.5)


def random_layer(shape: Shape) -> ExpertWeights:
    width, inner, count, _, gated = shape
    up, down = random(count, inner * (1 + gated), width), random(count, width, inner)
    return ExpertWeights(up, down, "silu" if gated else "relu2", None)


def seconds(layers: list[Callable[[], object]], repeats: int) -> float:
    """Return one layer's time."""

    def run() -> None:
        for layer in layers:
            layer()

    run()
    replay: Callable[[], None] = run
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        replay = graph.replay
        replay()
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        replay()
    synchronize()
    return (time.perf_counter() - started) / repeats / len(layers)


def main(layers: int = 4, repeats: int = 10) -> None:
    print(f"{'':16}{'tokens':>7}{'portable, µs':>14}{'chosen, µs':>12}{'TB/s':>7}{'TFLOP/s':>9}")
    for name, shape in SHAPES.items():
        stack, routing = [random_layer(shape) for _ in range(layers)], shape.routing
        parameters = stack[0].up[0].numel() + stack[0].down[0].numel()  # of an expert
        for tokens in TOKENS:
            x, logits = random(tokens, shape.width), torch.randn(tokens, shape.count, device=DEVICE)
            plan = plan_experts(x, routing, shape.count, stack[0])
            arguments = [(x, logits, routing, weights, None) for weights in stack]
            portable, chosen = (
                seconds([partial(run_plan, each, *own) for own in arguments], repeats)
                for each in (ExpertsPlan(plan.tiling), plan)
            )
            read = len(logits.topk(routing.chosen).indices.unique()) * parameters * x.itemsize
            flop = 2 * tokens * routing.chosen * parameters
            rates = f"{read / chosen / 1e12:7.2f}{flop / chosen / 1e12:9.0f}"
            print(f"{name:16}{tokens:7}{portable * 1e6:14.0f}{chosen * 1e6:12.0f}{rates}")


if __name__ == "__main__":
    typer.run(main)
