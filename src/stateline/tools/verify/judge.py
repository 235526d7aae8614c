"""Turns traces and noise into a report's checks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.tools.verify.features import Variant
from stateline.tools.verify.findings import Candidate, Check, Divergence, LayerResult, Side
from stateline.tools.verify.reference import EMBEDDING, ENCODER, HEAD, Comparison
from stateline.tools.verify.rounding import ALLOWANCE, coarsest, measure
from stateline.tools.verify.trace import Trace, logprob_errors

_SHOWN = 3  # tokens of each side at a divergence
_KINDS = {ENCODER: "all its layers", EMBEDDING: "the decoder's input", HEAD: "and the final norm"}


@dataclass
class Judge:
    """Compares traces with the `plain` engine's, and holds their errors to the rounding noise."""

    plain: Sequence[Trace]
    precision: str  # the plain engine's
    has_experts: bool
    tokenizer: Tokenizer | None

    def precision_for(self, variant: Variant | None = None) -> str:
        """Return the precision whose rounding noise the logprobs may show.

        With experts it is at least bfloat16. A near-tie that routes one token to another expert
        moves all later ones, and only in bfloat16 does that happen often enough to measure.
        """
        theirs = variant.precision if variant else self.precision
        return coarsest(self.precision, theirs, "bfloat16" if self.has_experts else "float32")

    def layers(self, comparison: Comparison, kinds: Sequence[str]) -> list[LayerResult]:
        named = _KINDS | {f"layer {index}": kind for index, kind in enumerate(kinds)}
        noise = comparison.noise[self.precision].layers
        layers = []
        for name, errors in comparison.errors.layers.items():
            decoded = None if name == ENCODER else self._decoded()
            found = measure(errors, noise[name], spare_outliers=self.has_experts, decoded=decoded)
            layers.append(LayerResult(name, named[name], found))
        return layers

    def against_reference(self, comparison: Comparison) -> Check:
        """Compare with the reference at every position, since it was fed the engine's tokens."""
        places = [
            (prompt, position)
            for prompt, pair in enumerate(zip(self.plain, comparison.traces, strict=True))
            for position in _differences(*pair)
        ]
        noise = comparison.noise[self.precision_for()].logprobs
        variant = Variant("reference", "end to end", comparison.traces)
        return self._check(variant, comparison.errors.logprobs, self._decoded(), noise, places)

    def against_itself(self, variant: Variant, comparison: Comparison) -> Check:
        """Compare with a variant up to their first different token, after which inputs differ."""
        noise = comparison.noise[self.precision_for(variant)].logprobs
        if variant.draft_errors is not None:
            found = measure(variant.draft_errors, noise, spare_outliers=self.has_experts)
            return Check(variant.name, found, variant.note)
        if not variant.traces:
            return Check(variant.name, note=variant.note)
        errors, decoded, places = [], [], []
        for prompt, (plain, other) in enumerate(zip(self.plain, variant.traces, strict=True)):
            parted = _differences(plain, other)[:1]
            end = parted[0] + 1 if parted else None
            in_prompt = logprob_errors(plain.prompt_top, other.prompt_top)
            in_output = logprob_errors(plain.output_top, other.output_top)[:end]
            errors += [in_prompt, in_output]
            decoded.append(other.decoded[: len(in_prompt) + len(in_output)])
            places += [(prompt, position) for position in parted]
        return self._check(variant, torch.cat(errors), torch.cat(decoded), noise, places)

    def _decoded(self) -> Tensor:
        return torch.cat([trace.decoded for trace in self.plain])

    def _check(
        self,
        variant: Variant,
        errors: Tensor,
        decoded: Tensor,
        noise: Tensor,
        places: list[tuple[int, int]],
    ) -> Check:
        partings, tie = [], ALLOWANCE * noise.max().item()
        for prompt, position in places:
            plain, other = self.plain[prompt], variant.traces[prompt]
            sides = (
                self._side("engine", plain, position, rival=other.chosen[position]),
                self._side(variant.name, other, position, rival=plain.chosen[position]),
            )
            is_tie = all(abs(side.margin) <= tie for side in sides)
            partings.append(Divergence(prompt, position, sides, is_tie))
        found = measure(errors, noise, spare_outliers=self.has_experts, decoded=decoded)
        return Check(variant.name, found, variant.note, partings)

    def _side(self, name: str, trace: Trace, position: int, rival: int) -> Side:
        token_ids, logprobs = (column[position].tolist() for column in trace.output_top)
        listed, chosen = dict(zip(token_ids, logprobs, strict=True)), trace.chosen[position]
        margin = listed.get(chosen, logprobs[-1]) - listed.get(rival, logprobs[-1])
        top = [
            Candidate(
                token_id, logprob, self.tokenizer.token_text(token_id) if self.tokenizer else None
            )
            for rank, (token_id, logprob) in enumerate(listed.items())
            if rank < _SHOWN or token_id in (chosen, rival)
        ]
        return Side(name, chosen, margin, top)


def check_of_layers(layers: Sequence[LayerResult]) -> Check:
    """Sum up the layers as one check, by the first that is off or else the worst."""
    if not layers:
        return Check("layers", note="they run in other processes")
    off = [layer for layer in layers if not layer.measure.is_rounding]
    if off:
        return Check("layers", off[0].measure, f"{len(off)} off, first {off[0].name}")
    worst = max(layers, key=lambda layer: layer.measure.ratio)
    return Check("layers", worst.measure, f"the worst is {worst.name}")


def _differences(one: Trace, other: Trace) -> list[int]:
    pairs = enumerate(zip(one.chosen, other.chosen, strict=False))  # a NaN ends one early
    return [position for position, (ours, theirs) in pairs if ours != theirs]
