"""The log and progress bars, which go to stderr, and the console for commands' results."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Literal

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

# Messages quote prompts and paths, so brackets and colons in them are never read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
logger = logging.getLogger("stateline")


class _DefaultHandler(logging.Handler):
    """Prints log lines above any progress bar, until the program sets up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.propagate and logging.getLogger().handlers:
            return
        if record.levelno >= logging.WARNING:
            line, style = f"{record.levelname.capitalize()}: {self.format(record)}", "yellow"
        else:
            line, style = self.format(record), "dim"
        console.print(line, style=style, soft_wrap=True)


class _TimedFormatter(logging.Formatter):
    """Starts a line with its time, in ISO 8601, and its level."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created).astimezone()
        stamp = moment.isoformat(timespec="milliseconds")
        return f"{stamp} {record.levelname} {super().format(record)}"


logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log_with_times() -> None:
    """Log as a server does: with times, and with libraries' warnings in the same form."""
    handler = logging.StreamHandler()
    handler.setFormatter(_TimedFormatter())
    logging.basicConfig(handlers=[handler])


def logs_times() -> bool:
    return any(isinstance(it.formatter, _TimedFormatter) for it in logging.getLogger().handlers)


@contextmanager
def progress(
    description: str,
    total: int,
    *,
    unit: Literal["items", "bytes"] = "items",
    enabled: bool = True,
) -> Iterator[Callable[[int], None]]:
    """Show a bar, and yield `advance(n)`. A log file gets only the bar's last state."""
    if not enabled:
        yield lambda _: None
        return
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True) if unit == "bytes" else MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        auto_refresh=console.is_terminal or console.is_jupyter,
        refresh_per_second=4,  # each redraw takes the GIL from the step loop
        redirect_stdout=False,  # rich would send the program's results to stderr
    ) as bars:
        task = bars.add_task(description, total=total)
        yield lambda n: bars.advance(task, n)
