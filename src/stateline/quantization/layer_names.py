"""Matches layers against a `quantization_config`'s lists of targets and exclusions."""

import re
from collections.abc import Collection, Sequence

from stateline.config.hf_config import config_error


class LayerList:
    """An entry is a layer's name, its first or last parts, a glob, a `re:` pattern, or a class."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.entries = {entry.rstrip(".") for entry in entries}
        patterns = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
        patterns += [
            rf"(?:{entry.replace('*', '.*').replace('..*', '.*')})(?:\.|$)"
            for entry in entries
            if "*" in entry and not entry.startswith("re:")
        ]
        try:
            self.patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise config_error(
                f"quantization_config lists {error.pattern!r}, which is no pattern ({error.msg})"
            ) from error

    @property
    def has_a_class(self) -> bool:
        return any(entry.isidentifier() and entry[0].isupper() for entry in self.entries)

    def matches(self, layer_names: Collection[str]) -> bool:
        """Whether a layer is listed under any of its names."""
        return any(map(self._matches, layer_names))

    def _matches(self, layer: str) -> bool:
        dots = [dot.start() for dot in re.finditer(r"\.", layer)]
        parts = [layer, *(layer[:dot] for dot in dots), *(layer[dot + 1 :] for dot in dots)]
        return not self.entries.isdisjoint(parts) or any(p.match(layer) for p in self.patterns)
