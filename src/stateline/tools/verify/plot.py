"""Draws each layer's error beside the reference's noise."""

from pathlib import Path

from stateline.errors import InvalidArgumentError
from stateline.tools.verify.findings import Report
from stateline.tools.verify.rounding import ALLOWANCE

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError:
    raise InvalidArgumentError("--plot needs matplotlib. Run: pip install matplotlib") from None

_MOST_LABELS = 36


def check_destination(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidArgumentError(
            f"Can't tell the format of {path}. End it in .png, .svg or .pdf."
        )
    if not path.parent.is_dir():
        raise InvalidArgumentError(f"There is no folder {path.parent} for the plot. Create it.")


def draw(report: Report, path: Path) -> None:
    names = [layer.name.removeprefix("layer ") for layer in report.layers]
    measures = [layer.measure for layer in report.layers]
    places, noise = range(len(names)), [each.noise for each in measures]
    limits = [ALLOWANCE * each for each in noise]
    # A logarithmic axis has no place for an exact result, nor for a lost one.
    lowest, highest = min(noise) / 10, max(limits) * 1e6
    errors = [min(max(each.error, lowest), highest) for each in measures]

    figure = Figure(figsize=(9, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    band = f"What rounding explains: up to {ALLOWANCE:g} times the noise"
    axes.fill_between(places, lowest, limits, step="mid", color="#e3ecf4", label=band)
    axes.step(places, noise, where="mid", color="#7f96aa", label="The reference's own noise")
    for is_rounding, colour, label in ((True, "#1f4e79", "The engine"), (False, "#c62828", "Off")):
        if chosen := [at for at in places if measures[at].is_rounding == is_rounding]:
            axes.plot(chosen, [errors[at] for at in chosen], "o", color=colour, label=label)

    every = -(-len(names) // _MOST_LABELS)
    labelled = [at for at in places if not names[at].isdecimal() or int(names[at]) % every == 0]
    axes.set_xticks(labelled, [names[at] for at in labelled])
    for tick in axes.get_xticklabels():
        tick.set_rotation(0 if tick.get_text().isdecimal() else 90)
    axes.set(yscale="log", xlabel="Layer", ylabel="Relative error (head: log-probability)")
    axes.set_title(f"{report.engine}\n{report.verdict}: {report.reason}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    try:
        figure.savefig(path)
    except OSError as error:
        raise InvalidArgumentError(
            f"Can't write {path}: {error.strerror}. Choose another place."
        ) from None
