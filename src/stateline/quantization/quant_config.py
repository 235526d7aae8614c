"""Reads a checkpoint's `quantization_config`, and finds the format that implements it."""

import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Self

from stateline.config.engine import QUANT_FORMATS
from stateline.config.hf_config import Config, Key, config_error
from stateline.errors import ModelLoadError
from stateline.kernels.interface.packed import SMALLEST_GROUP
from stateline.quantization.packed import PackedMethod
from stateline.quantization.quant_method import QuantMethod
from stateline.quantization.stored import StoredTensor

HEAD_LAYER = "lm_head"
_KEYS = ("quantization_config", "compression_config", "text_config.quantization_config")


class UnsupportedFormatError(Exception):
    """A `quantization_config` has something that a format doesn't implement. The text names it."""


class QuantConfig(ABC):
    """A quantized checkpoint's `quantization_config`, and the way in which its files store it."""

    description: ClassVar[str]  # the checkpoints that it reads, for the refusal of others
    online_method: ClassVar[QuantMethod | None] = None  # for quantizing a checkpoint as it loads
    # What `stateline verify` takes its rounding to be. None: that of the model's dtype.
    precision: str | None = None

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
    method, formats = section.get("quant_method"), dict.fromkeys(map(format_named, QUANT_FORMATS))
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


def require(section: Config, key: Key, *supported: object) -> None:
    if section.has(key) and section.get(key) not in supported:
        name = key if isinstance(key, str) else key[0]
        raise UnsupportedFormatError(f"{name} set to {str(section.get(key))[:60]}")


def entries(section: Config, key: str) -> dict[str, Config]:
    """Read an object of objects, whose keys may have dots."""
    listed = section.section(key)
    for name, entry in listed.stored.items():
        if not isinstance(entry or {}, Mapping):
            raise config_error(f"{listed.prefix}{name} must be an object")
    return {name: Config(entry or {}, {}, f"{name}.") for name, entry in listed.stored.items()}


def integer_method(
    bits: int, group_size: int | None, symmetric: bool, is_ordered: bool = False
) -> PackedMethod:
    """The method of a config's integers. Only the tensors can say which activation order it is."""
    if bits not in (4, 8):
        raise UnsupportedFormatError(f"{bits}-bit integers")
    if group_size and group_size % SMALLEST_GROUP:
        raise UnsupportedFormatError(f"groups of {group_size}, no multiple of {SMALLEST_GROUP}")
    order_hash = 0 if is_ordered and group_size else None
    return PackedMethod("int4" if bits == 4 else "int8", group_size, not symmetric, order_hash)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise config_error(
            f"quantization_config lists {pattern!r}, which is no pattern ({error.msg})"
        ) from error


def _as_pattern(glob: str) -> str:
    """Translate a glob. Some lists hold regular expressions too, whose `.*` is kept.

    A glob's last dot counts: `layers.1.*` is a layer with all its parts, and not `layers.10`.
    """
    if not glob.startswith(".*"):
        glob = glob.removesuffix(".*")
    return glob.replace("*", ".*").replace("..*", ".*")


class LayerList:
    """A config's targets or exclusions: names, their ends, globs, `re:` patterns or classes."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.entries = {entry.rstrip(".") for entry in entries}
        patterns = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
        globs = [entry for entry in entries if "*" in entry and not entry.startswith("re:")]
        if globs:  # as one pattern, since a hundred of them may meet 40,000 experts' matrices
            patterns.append(rf"(?:{'|'.join(map(_as_pattern, globs))})(?:\.|$)")
        self.patterns = [*map(compile_pattern, patterns)]
        classes = {entry for entry in self.entries if entry.isidentifier() and entry[0].isupper()}
        self.has_linear_class = bool(classes - {"Embedding"})

    @classmethod
    def anywhere(cls, entries: Sequence[str]) -> Self:
        """A list whose entries may also be the middle of a name, such as `self_attn`."""
        either = "|".join(re.escape(entry.strip(".")) for entry in entries)
        return cls([*entries, rf"re:.*\.(?:{either})\."])

    def matches(self, layer_names: Collection[str]) -> bool:
        """Whether a layer is listed under any of its names."""
        return any(map(self._matches, layer_names))

    def _matches(self, layer: str) -> bool:
        dots = [dot.start() for dot in re.finditer(r"\.", layer)]
        parts = [layer, *(layer[:dot] for dot in dots), *(layer[dot + 1 :] for dot in dots)]
        return not self.entries.isdisjoint(parts) or any(p.match(layer) for p in self.patterns)
