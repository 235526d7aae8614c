"""Prints the table of docs/performance.md from the reports in results/, and draws its chart."""

import json
from pathlib import Path
from typing import NamedTuple

import typer

from stateline.protocol.worker_messages import ModelFacts
from stateline.tools.bench.roofline import Speeds, computed_limit
from stateline.tools.bench.workloads import find_workload

RESULTS = Path(__file__).parent / "results"
H100 = Speeds(bytes_per_s=3.0e12, flop_per_s=786e12)
MODELS = {
    "mamba-codestral-7b": "Codestral 7B",
    "bamba-9b": "Bamba 9B",
    "zamba2-2.7b": "Zamba2 2.7B",
    "qwen3.5-0.8b": "Qwen3.5 0.8B",
    "minitron-4b": "Minitron 4B",
}
UNITS = {
    "decode1": "ms",
    "decode64": "ms",
    "decode256": "ms",
    "prefill": "tokens/s",
    "mixed": "tokens/s",
}


class Cell(NamedTuple):
    unit: str
    stateline: float
    vllm: float
    limit: float

    @property
    def ratio(self) -> float:
        return self.speed(self.stateline, over=self.vllm)

    def speed(self, figure: float, over: float) -> float:
        return over / figure if self.unit == "ms" else figure / over

    def text(self, figure: float) -> str:
        number = f"{figure:.2f}" if self.unit == "ms" else f"{figure:,.0f}"
        return f"{number} ({self.speed(figure, over=self.limit):.0%})"


def read_cell(model: str, name: str) -> Cell:
    ours, theirs = (
        json.loads((RESULTS / f"{engine}-{model}.json").read_bytes())
        for engine in ("stateline", "vllm")
    )
    workload = find_workload(name)
    in_bfloat16 = {f"{it}_bytes": 2 * ours["facts"][f"{it}_parameters"] for it in ("block", "head")}
    limit = computed_limit(workload, ModelFacts(**ours["facts"] | in_bfloat16), H100)
    figures = (report[name][workload.figure] for report in (ours["workloads"], theirs))
    return Cell(UNITS[name], *figures, limit)


def table() -> str:
    rows = [["", "", *MODELS.values()], ["---", "---", *["--:"] * len(MODELS)]]
    for name, unit in UNITS.items():
        cells = [read_cell(model, name) for model in MODELS]
        rows += [
            [f"`{name}`, {unit}", "Stateline", *(cell.text(cell.stateline) for cell in cells)],
            ["", "vLLM", *(cell.text(cell.vllm) for cell in cells)],
            ["", "**ratio**", *(f"**{cell.ratio:.2f}**" for cell in cells)],
        ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(path: Path) -> None:
    from matplotlib.figure import Figure  # the table doesn't need it

    figure = Figure(figsize=(10.5, 2.6), dpi=110, layout="constrained")
    panels = figure.subplots(ncols=len(MODELS), sharex=True, sharey=True)
    for axes, (model, title) in zip(panels, MODELS.items(), strict=True):
        bars = axes.barh(list(UNITS), [read_cell(model, n).ratio for n in UNITS], color="#1f4e79")
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="#e08a1e")
        axes.set(title=title, xticks=range(7))
        axes.margins(x=0.35)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Stateline's speed divided by vLLM's, on an H100", fontsize=10)
    figure.savefig(path)


def main(chart: Path | None = None) -> None:
    print(table())
    if chart:
        draw(chart)


if __name__ == "__main__":
    typer.run(main)
