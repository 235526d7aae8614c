"""The report of `verify --batch-invariant`, as a table and as JSON."""

from typing import Any, NamedTuple

from rich.table import Column, Table

from stateline.console import stdout
from stateline.tools.verify.bit_taps import LayerBits
from stateline.tools.verify.findings import Verdict


class BitCheck(NamedTuple):
    """One trial's positions, each with a token and its top logprobs."""

    name: str
    compared: int = 0  # none if it was skipped, and `note` says why
    differing: int = 0
    note: str = ""
    layer: LayerBits | None = None

    @property
    def verdict(self) -> Verdict:
        return "mismatch" if self.differing else "match" if self.compared else "skipped"


class BitReport(NamedTuple):
    model: str
    engine: str
    checks: list[BitCheck]

    @property
    def failed(self) -> list[BitCheck]:
        return [check for check in self.checks if check.differing]

    @property
    def verdict(self) -> Verdict:
        return "mismatch" if self.failed else "match"

    @property
    def first_bad_layer(self) -> LayerBits | None:
        return next((check.layer for check in self.failed if check.layer), None)

    @property
    def reason(self) -> str:
        if not self.failed:
            return "Every token and log-probability has the same bits."
        names = ", ".join(check.name for check in self.failed)
        if not (layer := self.first_bad_layer):
            return (
                f"Bits differ in: {names}. No layer was seen to: the cause is in the head, the "
                "sampler or a graph, or the layers run in other processes."
            )
        return (
            f"Bits differ in: {names}. The first layer that differs is {layer.name} "
            f"({layer.kind}), at position {layer.position} of prompt {layer.prompt}."
        )

    def as_json(self) -> dict[str, Any]:
        layer = self.first_bad_layer
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "first_bad_layer": layer and layer.name,
            "model": self.model,
            "engine": self.engine,
            "checks": [
                it._asdict() | {"verdict": it.verdict, "layer": it.layer and it.layer._asdict()}
                for it in self.checks
            ],
        }

    def print(self) -> None:
        counts = (Column(name, justify="right") for name in ("positions", "differ"))
        table = Table(Column("check", overflow="fold"), "verdict", *counts, "first layer", "note")
        for check in self.checks:
            figures = (
                f"{n:,}" if check.compared else "" for n in (check.compared, check.differing)
            )
            layer, style = check.layer and check.layer.name, "red" if check.differing else None
            table.add_row(check.name, check.verdict, *figures, layer, check.note, style=style)
        stdout.print(f"{self.model}: {self.engine}")
        stdout.print(table)
        style = "red" if self.failed else "green"
        stdout.print(f"\nVerdict: {self.verdict}. {self.reason}", style=style)
