"""The report of a verification: each layer's error, each check's verdict, and divergences."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stateline.tools.verify.rounding import ALLOWANCE, Measure

Verdict = Literal["match", "rounding", "mismatch", "skipped", "unverified"]


class Candidate(NamedTuple):
    token_id: int
    logprob: float
    text: str | None = None


class Side(NamedTuple):
    """What one side chose at a divergence, and its likeliest tokens there."""

    name: str
    chosen: int
    margin: float  # by how much it prefers its own token to the other side's
    top: list[Candidate]


class Divergence(NamedTuple):
    """A position at which two sides take different tokens."""

    prompt: int
    position: int  # in the output
    sides: tuple[Side, Side]
    is_tie: bool


class LayerResult(NamedTuple):
    name: str
    kind: str
    measure: Measure


@dataclass
class Check:
    """One comparison: with the reference, or with the engine under one feature."""

    name: str
    measure: Measure | None = None  # None: it was skipped, and `note` says why
    note: str = ""
    partings: list[Divergence] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        if self.measure is None:
            return "skipped"
        if not (self.measure.is_rounding and all(parting.is_tie for parting in self.partings)):
            return "mismatch"
        return "rounding" if self.partings else "match"


@dataclass
class Report:
    model: str
    engine: str
    reference: str | None = None
    corrections: list[str] = field(default_factory=list)
    layers: list[LayerResult] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    obstacle: str | None = None  # why nothing could be compared

    @property
    def verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self.checks}
        in_order: tuple[Verdict, ...] = ("mismatch", "rounding", "match")
        return next((verdict for verdict in in_order if verdict in verdicts), "unverified")

    @property
    def first_bad_layer(self) -> LayerResult | None:
        return next((layer for layer in self.layers if not layer.measure.is_rounding), None)

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if check.verdict == "mismatch"]

    @property
    def reason(self) -> str:
        if self.obstacle:
            return self.obstacle
        if layer := self.first_bad_layer:
            return f"The first layer that is off is {layer.name} ({layer.kind})."
        if self.failed:
            return f"Rounding doesn't explain: {', '.join(self.failed)}."
        if self.verdict == "rounding":
            return "Tokens part only at near-ties, and the errors are those of rounding."
        return "The tokens are the same, and the errors are those of rounding."

    def as_json(self) -> dict[str, Any]:
        bad_layer = self.first_bad_layer
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "first_bad_layer": bad_layer.name if bad_layer else None,
            "model": self.model,
            "engine": self.engine,
            "reference": self.reference,
            "corrections": self.corrections,
            "allowance": ALLOWANCE,
            "checks": [
                {"name": check.name, "verdict": check.verdict, "note": check.note}
                | _figures(check.measure)
                | {"partings": _plain(check.partings)}
                for check in self.checks
            ],
            "layers": [
                {"name": layer.name, "kind": layer.kind} | _figures(layer.measure)
                for layer in self.layers
            ],
        }


def _figures(measure: Measure | None) -> dict[str, Any]:
    return {name: _plain(getattr(measure, name, None)) for name in ("error", "noise", "ratio")}


def _plain(value: Any) -> Any:
    """JSON has no named tuples, and no NaN or infinity."""
    if hasattr(value, "_asdict"):
        return {name: _plain(each) for name, each in value._asdict().items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
