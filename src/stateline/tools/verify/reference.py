"""Feeds the engine's tokens to a reference: in float32, and again with the engine's rounding."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stateline.console import logger
from stateline.errors import StatelineError
from stateline.frontend.prompts import Prompt
from stateline.tools.verify import rounding
from stateline.tools.verify.probe import Case, release_memory
from stateline.tools.verify.trace import Trace, logprob_errors, relative_errors

ENCODER, EMBEDDING, HEAD = "encoder", "embedding", "head"


class IncomparableError(StatelineError):
    """There is nothing trustworthy to compare the engine with."""


class Reference(ABC):
    """An implementation of the model to compare with. It holds no weights until `load`."""

    name: str
    corrections: Sequence[str] = ()

    @abstractmethod
    def load(self, precision: str) -> torch.nn.Module: ...

    @abstractmethod
    def unload(self) -> None: ...

    @abstractmethod
    def run(self, prompt: Prompt, output: list[int], forced: Sequence[Tensor] = ()) -> Trace:
        """Run one forward pass over the prompt and all but the last token of the output.

        With `forced` streams, each layer reads its input from them, and not from the layer before.
        The trace still has what each layer wrote, so an error stays in the layer that made it.
        """


@dataclass
class Errors:
    """The errors against the float32 reference, with one figure for each token of every case."""

    logprobs: Tensor  # with nothing forced, so with all that builds up over the layers
    layers: dict[str, Tensor]  # each part's own, in the order in which they run


@dataclass
class Comparison:
    traces: list[Trace]  # the reference's, with nothing forced
    errors: Errors  # the engine's
    noise: dict[str, Errors]  # the reference's own, in each precision


def compare(
    reference: Reference, cases: Sequence[Case], ours: Sequence[Trace], precisions: Collection[str]
) -> Comparison:
    """Measure the engine's errors, and the reference's own noise in each of the `precisions`."""

    def run_all() -> tuple[list[Trace], list[Trace]]:
        free, forced = [], []
        for case, trace in zip(cases, ours, strict=True):
            free.append(replace(reference.run(case.prompt, trace.chosen), streams=[]))
            if trace.streams:
                streams = [stream.nan_to_num(0, 0, 0) for stream in trace.streams]
                forced.append(reference.run(case.prompt, trace.chosen, streams))
        return free, forced

    logger.info("Running the reference")
    with _loaded(reference, "float32"):
        exact = run_all()
    noises = {}
    for precision in precisions:
        logger.info("Measuring the reference's rounding in %s", precision)
        with _loaded(reference, precision, disturbed=precision == "float32"):
            noises[precision] = _as_noise(_errors(*run_all(), *exact), precision)
    return Comparison(exact[0], _errors(ours, ours, *exact), noises)


@contextmanager
def _loaded(reference: Reference, precision: str, *, disturbed: bool = False) -> Iterator[None]:
    try:
        if disturbed:
            rounding.disturb_last_bits(reference.load(precision))
        else:
            reference.load(precision)
        yield
    finally:
        reference.unload()
        release_memory()


def _errors(
    free: Sequence[Trace],
    forced: Sequence[Trace],
    exact_free: Sequence[Trace],
    exact_forced: Sequence[Trace],
) -> Errors:
    pairs = zip(free, exact_free, strict=True)
    logprobs = torch.cat([logprob_errors(found.top, exact.top) for found, exact in pairs])
    layers = defaultdict(list)
    for found, exact in zip(forced, exact_forced, strict=False):  # none, if no layer was tapped
        if found.encoded is not None and exact.encoded is not None:
            layers[ENCODER].append(relative_errors(found.encoded, exact.encoded))
        for index, streams in enumerate(zip(found.streams, exact.streams, strict=True)):
            layers[f"layer {index - 1}" if index else EMBEDDING].append(relative_errors(*streams))
        layers[HEAD].append(logprob_errors(found.top, exact.top))
    in_order = sorted(layers, key=lambda name: name != ENCODER)
    return Errors(logprobs, {name: torch.cat(layers[name]) for name in in_order})


def _as_noise(errors: Errors, precision: str) -> Errors:
    if not errors.logprobs.isfinite().all():
        raise IncomparableError(
            f"The reference itself gives NaN or infinity, in float32 or {precision}. "
            "Check the weights, or try a dtype with more range."
        )
    least = rounding.one_rounding(precision)
    # A stream that the engine has ruined can make the reference overflow, which is no noise.
    layers = {
        name: each.nan_to_num(0, posinf=0).clamp(min=least) for name, each in errors.layers.items()
    }
    return Errors(errors.logprobs.clamp(min=least), layers)
