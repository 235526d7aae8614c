"""Records a hash of each token's bits at each layer, in any batch, to find where two runs part."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stateline.executor.uniproc import UniProcExecutor
from stateline.kernels.interface.basic import parts_of
from stateline.tools.verify.probe import Probe
from stateline.tools.verify.taps import Taps
from stateline.worker.model_runner import ModelRunner


class LayerBits(NamedTuple):
    """The first layer whose output differs, and at which token of which prompt."""

    name: str
    kind: str
    prompt: int
    position: int


class BitTaps(Taps):
    """`expected` are those of an earlier run. A request's seed must be its prompt's number."""

    def __init__(self, runner: ModelRunner, expected: "BitTaps | None") -> None:
        super().__init__(runner.forward.decoder)
        self.expected = expected
        self._params = runner.sampler.params
        # By sequence: its prompt's number, and the hash at each (position, layer). Drafts that are
        # taken back are overwritten.
        self.sequences: dict[int, tuple[int, dict[tuple[int, int], int]]] = {}
        self._seen: list[object] = []  # keeps each id in use

    def _tap(
        self, index: int, forced: Tensor | None, entrance: nn.Module, given: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        x, residual, step = given
        both = torch.cat([each.float() for each in (*parts_of(x), residual)], dim=1).cpu().numpy()
        for span in step.host_spans:
            if span.size and (params := self._params[span.row]).seed is not None:
                self._seen.append(params)
                _, hashes = self.sequences.setdefault(id(params), (params.seed, {}))
                for offset, row in enumerate(both[span.first_token :][: span.size]):
                    hashes[span.start + offset, index] = hash(row.tobytes())
        return given

    def release(self) -> None:
        """Let go of the model, so that its memory can be freed."""
        del self._blocks, self._encoder, self._entrances


@contextmanager
def recording(probe: Probe, expected: BitTaps | None = None) -> Iterator[BitTaps | None]:
    """Tap every token, so with no graphs and no pruning. None if the ranks are other processes."""
    if not isinstance(executor := probe.client.core.executor, UniProcExecutor):
        yield None
        return
    runner = executor.worker.runner
    forward, taps = runner.forward, BitTaps(runner, expected)
    before, forward.graphs, forward.prunes = (forward.graphs, forward.prunes), {}, False
    try:
        with taps.attached():
            yield taps
    finally:
        forward.graphs, forward.prunes = before
        taps.release()


def first_difference(taps: BitTaps) -> LayerBits | None:
    """Take each sequence's earliest token that differs, and of those the one at the first layer."""
    assert taps.expected
    expected, found = dict(taps.expected.sequences.values()), []
    for number, hashes in taps.sequences.values():
        wanted = expected[number]
        differing = [place for place, bits in hashes.items() if wanted.get(place, bits) != bits]
        if differing:
            position, index = min(differing)
            found.append((index, number, position))
    if not found:
        return None
    index, number, position = min(found)  # a tap sees the output of the layer before it
    if not index:
        return LayerBits("the embedding", "or an encoder", number, position)
    return LayerBits(f"layer {index - 1}", taps.kinds[index - 1], number, position)
