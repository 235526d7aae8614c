"""Prints the tables of docs/performance.md and the README from results/, and draws the chart."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import typer

RESULTS = Path(__file__).parent / "results"
FLOP_PER_S = 786e12  # a card's own rate varies with how briefly it is held
MODELS = {
    "nemotron-3-nano-half": "Nemotron-3-Nano",
    "qwen3.5-35b-a3b-half": "Qwen3.5 35B-A3B",
    "mamba-codestral-7b": "Codestral 7B",
    "bamba-9b": "Bamba 9B",
    "zamba2-2.7b": "Zamba2 2.7B",
    "qwen3.5-0.8b": "Qwen3.5 0.8B",
    "minitron-4b": "Minitron 4B",
}
# With its title in the README, if it is there.
WORKLOADS = {
    "decode1": "Decoding 1 sequence",
    "decode64": None,
    "decode256": "Decoding 256",
    "decode32k": "Decoding 4 after 32,000 tokens",
    "prefill": "8 prompts of 2,048 tokens",
    "prefill32k": "A prompt of 32,000",
    "prefill128k": "A prompt of 128,000",
    "mixed": "512 requests of mixed lengths",
}


class Cell(NamedTuple):
    """One model on one workload."""

    stateline: str
    vllm: str
    by_clock: float
    by_kernel_time: float | None

    @property
    def least_ratio(self) -> float:
        return min(self.by_clock, self.by_kernel_time or self.by_clock)


def read(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def vllm_runs(model: str, workload: str) -> list[dict[str, float]]:
    reports = [read(path.stem) for path in RESULTS.glob(f"vllm-{model}-ring-*.json")]
    runs = [report["workloads"].get(workload) for report in reports]
    return [run for run in runs if run] or [read("vllm-0.26-best")[model][workload]]


def read_cell(model: str, workload: str) -> Cell | None:
    report = read(f"stateline-{model}")
    if not (ours := report["workloads"].get(workload)):
        return None
    figure, limit, theirs = ours["figure"], ours["limit"], vllm_runs(model, workload)
    if figure == "input_tok_s":
        limit *= FLOP_PER_S / report["device"]["flop_per_s"]
    best, power, form = (min, -1, ".2f") if figure == "ms_per_step" else (max, 1, ",.0f")

    def ratio(key: str) -> float:
        return (ours[key] / best(run[key] for run in theirs)) ** power

    return Cell(
        f"{ours[figure]:{form}} ({(ours[figure] / limit) ** power:.0%})",
        f"{best(run[figure] for run in theirs):{form}}",
        ratio(figure),
        ratio("by_kernel_time") if "by_kernel_time" in ours else None,
    )


def markdown(labels: int, rows: Iterable[list[str]]) -> str:
    head = [[""] * labels + [*MODELS.values()], ["---"] * labels + ["--:"] * len(MODELS)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (*head, *rows))


def table() -> str:
    texts = {
        "Stateline": lambda cell: cell.stateline,
        "vLLM": lambda cell: cell.vllm,
        "**ratio**": lambda cell: f"**{cell.by_clock:.2f}**",
        "by kernel time": lambda cell: f"{cell.by_kernel_time:.2f}" if cell.by_kernel_time else "",
    }
    rows = []
    for workload in WORKLOADS:
        title = f"`{workload}`, {'ms' if workload.startswith('decode') else 'tokens/s'}"
        cells = [read_cell(model, workload) for model in MODELS]
        for name, text in texts.items():
            if any(row := [text(cell) if cell else "" for cell in cells]):
                rows.append([title, name, *row])
            title = ""
    return markdown(2, rows)


def headline() -> str:
    def text(cell: Cell | None) -> str:
        return f"{cell.least_ratio:.2f}" if cell else ""

    rows = (
        [title, *(text(read_cell(model, workload)) for model in MODELS)]
        for workload, title in WORKLOADS.items()
        if title
    )
    return markdown(1, rows)


def draw(path: Path) -> None:
    from matplotlib.figure import Figure  # the tables don't need it

    figure = Figure(figsize=(12, 3.2), dpi=110, layout="constrained")
    panels = figure.subplots(ncols=len(MODELS), sharex=True, sharey=True)
    for axes, (model, title) in zip(panels, MODELS.items(), strict=True):
        cells = [read_cell(model, name) for name in WORKLOADS]
        ratios = [cell.least_ratio if cell else 0 for cell in cells]
        bars = axes.barh(list(WORKLOADS), ratios, color="#1f4e79")
        axes.bar_label(bars, [f"{it:.2f}" if it else "" for it in ratios], padding=3)
        axes.axvline(1, color="#e08a1e")
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.4)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Stateline's speed divided by vLLM's, on an H100", fontsize=10)
    figure.savefig(path)


def main(chart: Path | None = None) -> None:
    print(table(), headline(), sep="\n\n")
    if chart:
        draw(chart)


if __name__ == "__main__":
    typer.run(main)
