"""Records what enters each layer of our decoder, and can put something in its place."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from stateline.kernels.interface.basic import parts_of
from stateline.layers.block import (
    BlockOutput,
    BlockWrapper,
    FusedForward,
    ParallelLayers,
    unwrapped,
)
from stateline.layers.decoder import Decoder
from stateline.layers.shared_block import HybridBlock
from stateline.layers.weight import weights_of

PreHook = Callable[[nn.Module, tuple[Any, ...]], tuple[Any, ...]]


class Taps:
    """Records the residual stream at each layer's input.

    A layer is the blocks whose weights the checkpoint stores under one number.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._blocks, self._encoder = decoder.blocks, decoder.encoder
        layers = _layers(decoder)
        self.kinds = [" + ".join(map(_kind, blocks)) for blocks in layers]
        self._entrances = [*(blocks[0] for blocks in layers), decoder.final_norm]
        self._streams: list[list[Tensor]] = [[] for _ in self._entrances]
        self._encoded: list[Tensor] = []

    @contextmanager
    def attached(self, forced: Sequence[Tensor] = ()) -> Iterator[None]:
        """Record one sequence. `forced` streams need all its tokens in a single step."""
        with ExitStack() as hooks:
            for index, entrance in enumerate(self._entrances):
                tap = partial(self._tap, index, forced[index] if forced else None)
                hooks.enter_context(self._before(entrance, tap))
            if self._encoder:
                hooks.enter_context(self._encoder.register_forward_hook(self._tap_encoder))
            yield

    def streams(self) -> list[Tensor]:
        return [torch.cat(steps) for steps in self._streams]

    def encoded(self) -> Tensor | None:
        return torch.cat(self._encoded) if self._encoded else None

    @contextmanager
    def _before(self, entrance: nn.Module, tap: PreHook) -> Iterator[None]:
        """Tap a module's input. A block is wrapped, since a hook would switch its fusion off."""
        if entrance not in self._blocks:
            with entrance.register_forward_pre_hook(tap):
                yield
            return
        index = list(self._blocks).index(entrance)
        self._blocks[index] = _TappedBlock(entrance, tap)
        try:
            yield
        finally:
            self._blocks[index] = entrance

    def _tap(
        self, index: int, forced: Tensor | None, entrance: nn.Module, given: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        # The sum is what the entrance's norm is about to make.
        x, residual, step = given
        scale = getattr(getattr(unwrapped(entrance), "norm", entrance), "input_scale", 1.0)
        self._streams[index].append(residual.add(parts_of(x).sum(0), alpha=scale).cpu())
        if forced is None:
            return given
        return parts_of(x).new_zeros(residual.shape), residual.copy_(forced), step

    def _tap_encoder(self, _: nn.Module, __: object, encoded: Tensor) -> None:
        self._encoded.append(encoded.to("cpu", copy=True))


class _TappedBlock(BlockWrapper):
    def __init__(self, block: nn.Module, tap: PreHook) -> None:
        super().__init__(block)
        self.tap = tap

    def forward(self, *given: Any, **fusion: FusedForward) -> BlockOutput:
        return self.block(*self.tap(self.block, given), **fusion)


def _layers(decoder: Decoder) -> list[list[nn.Module]]:
    groups = [(number, list(blocks)) for number, blocks in groupby(decoder.blocks, _number)]
    numbered = [blocks for number, blocks in groups if number is not None]
    return numbered or [[block] for block in decoder.blocks]  # a plug-in may name them otherwise


def _number(block: nn.Module) -> str | None:
    """Return a block's layer number from its last weight, since its first may be shared."""
    names = [name for weight in weights_of(block) for name in weight.segments]
    found = re.search(r"\blayers\.(\d+)\.", names[-1]) if names else None
    return found[1] if found else None


def _kind(block: nn.Module) -> str:
    while hasattr(block, "layer") and not isinstance(block, HybridBlock):
        block = block.get_submodule("layer")
    if isinstance(block, ParallelLayers):
        return " | ".join(map(_kind, block.children()))
    return type(block).__name__
