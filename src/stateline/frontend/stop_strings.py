"""Incremental matching of stop strings."""

import re

_LINE_BREAKS = re.compile(r"\n*")


class StopStrings:
    """Holds a sequence's growing text, and cuts it at the first stop string.

    Skipped special tokens are held as hidden text, which stop strings match and the output omits.
    """

    def __init__(self, stops: list[str], keeps_stop: bool) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._longest = max(map(len, stops), default=0)
        self._text = ""
        self._hidden: list[tuple[int, int]] = []  # the start and end of each special token
        self._first = 0  # no stop string starts before this
        self._skips_line_breaks = False
        self._searched = 0  # none ends before this
        self._settled = 0  # the text before this can't become part of one

    @property
    def text(self) -> str:
        return self._visible(len(self._text))

    def append(self, piece: str, *, hidden: bool = False) -> None:
        if hidden:
            self._hidden.append((len(self._text), len(self._text) + len(piece)))
        self._text += piece

    def begin_at(self, offset: int) -> None:
        """Ignore stop strings up to a think block's end at `offset`, and in line breaks there."""
        self._first = offset + sum(end - start for start, end in self._hidden) * bool(offset)
        self._skips_line_breaks = bool(offset)

    def cut(self, *, allowed: bool) -> str | None:
        """Search what is new. If it completes a stop string, end the text there and return it."""
        searched, self._searched = self._searched, len(self._text)
        if self._skips_line_breaks and (breaks := _LINE_BREAKS.match(self._text, self._first)):
            self._first, self._skips_line_breaks = breaks.end(), breaks.end() == len(self._text)
        matches = []
        for stop in self._stops if allowed else ():
            start = self._text.find(stop, max(self._first, searched - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        # The first to be completed wins, so the cut doesn't depend on where tokens end.
        _, start, stop = min(matches)
        self._text, self._hidden = self._visible(start) + stop * self._keeps_stop, []
        return stop

    def settled_text(self) -> str:
        """Return the text, less an end that a later token could turn into a stop string."""
        if not self._stops or (self._keeps_stop and not self._hidden):
            return self._text
        # What was settled stays so, which keeps the work for a token small however long a stop is.
        self._settled = max(self._settled, len(self._text) - self._longest)
        while self._settled < len(self._text):
            end = self._text[self._settled :]
            if any(len(stop) > len(end) and stop.startswith(end) for stop in self._stops):
                break
            self._settled += 1
        return self._visible(self._settled)

    def _visible(self, length: int) -> str:
        """Return the first `length` characters, without the hidden ones."""
        parts, at = [], 0
        for start, end in self._hidden:
            parts.append(self._text[at : min(start, length)])
            at = end
        return "".join([*parts, self._text[at:length]])
