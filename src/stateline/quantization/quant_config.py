"""Reads a checkpoint's `quantization_config`, and finds the format that implements it."""

import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar, Self

from stateline.config.engine import QUANT_FORMATS
from stateline.config.hf_config import Config, config_error
from stateline.errors import ModelLoadError
from stateline.quantization.quant_method import QuantMethod
from stateline.quantization.stored import StoredTensor

_KEYS = ("quantization_config", "compression_config", "text_config.quantization_config")


class UnsupportedFormatError(Exception):
    """A `quantization_config` has something that a format doesn't implement. The text names it."""


class QuantConfig(ABC):
    """A quantized checkpoint's `quantization_config`, and the way in which its files store it."""

    description: ClassVar[str]  # the checkpoints that it reads, for the refusal of others
    online_method: ClassVar[QuantMethod | None] = None  # for quantizing a checkpoint as it loads
    # What `stateline verify` takes its rounding to be. None: that of the model's dtype.
    precision: ClassVar[str | None] = None

    @classmethod
    @abstractmethod
    def read(cls, section: Config) -> Self | None:
        """Read a `quantization_config`. Return None if its `quant_method` is another format's."""

    @abstractmethod
    def method_for(self, layer_names: Collection[str]) -> QuantMethod:
        """Return the method that the config's lists give a layer, which may have several names.

        This sizes a model without its files. Once they are open, the stored tensors decide.
        """

    @abstractmethod
    def group_tensors(self, stored: Sequence[StoredTensor], source: str) -> list[StoredTensor]:
        """Join each quantized matrix's tensors into one, with the plain matrix's name and shape.

        It gets a `method` and `extras`. Other tensors pass through, unless nothing needs them.
        """


def format_named(name: str) -> type[QuantConfig]:
    return pkgutil.resolve_name(QUANT_FORMATS[name])


def online_formats() -> list[str]:
    """List the formats that a checkpoint can be quantized to as it loads."""
    return [name for name in QUANT_FORMATS if format_named(name).online_method]


def read_quant_config(config: Config) -> QuantConfig | None:
    """Ask each format in turn, since several may share a `quant_method`. None: not quantized."""
    section = config.section(_KEYS)
    if not section.stored:
        return None
    method, formats = section.get("quant_method"), list(map(format_named, QUANT_FORMATS))
    unsupported = f"the method {method}" if method else "no quant_method"
    for candidate in formats:
        try:
            if quant_config := candidate.read(section):
                return quant_config
        except UnsupportedFormatError as error:
            unsupported = str(error)
    raise ModelLoadError(
        f"The config's quantization_config has {unsupported}, but the only quantized checkpoints "
        f"that Stateline runs are {'; '.join(each.description for each in formats)}. Use one of "
        "those, or the 16-bit checkpoint with "
        f"quantization={' or '.join(map(repr, online_formats()))}."
    )


class LayerList:
    """A config's targets or exclusions: names, their ends, globs, `re:` patterns or classes."""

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
