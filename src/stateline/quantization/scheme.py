"""Reads a config's `quantization_config`: which weights are in 8 bits, and how they are scaled."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stateline.config.hf_config import Config, config_error
from stateline.errors import ModelLoadError

Block = tuple[int, int]  # the rows and the columns that share a scale

_KEYS = ("quantization_config", "compression_config", "text_config.quantization_config")
_UNPACKED_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision")


class Names:
    """A list of layers. An entry is a name, its first or last parts, a pattern, or a class."""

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

    def holds(self, layer: str) -> bool:
        dots = [dot.start() for dot in re.finditer(r"\.", layer)]
        parts = [layer, *(layer[:dot] for dot in dots), *(layer[dot + 1 :] for dot in dots)]
        return not self.entries.isdisjoint(parts) or any(p.match(layer) for p in self.patterns)


class Group(NamedTuple):
    targets: Names | None  # None: every matrix
    block: Block | None  # None: a scale for each tensor, or for each row


@dataclass(frozen=True)
class Scheme:
    groups: Sequence[Group]
    ignored: Names
    narrow_inputs: bool = True

    def group_of(self, spellings: Collection[str]) -> Group | None:
        """The group of a layer, given all its names. None if it is not quantised."""
        if any(map(self.ignored.holds, spellings)):
            return None
        named = (g for g in self.groups if g.targets and any(map(g.targets.holds, spellings)))
        return next(named, None) or next((g for g in self.groups if not g.targets), None)


def read_scheme(config: Config) -> Scheme | None:
    section = config.section(_KEYS)
    if not section.stored:
        return None
    method = section.get("quant_method")
    if method == "fp8":
        return _read_fp8(section)
    if method == "compressed-tensors":
        return _read_compressed_tensors(section)
    raise _refusal(f"the method {method}" if method else "no quant_method")


def _read_fp8(section: Config) -> Scheme:
    _require(section, "fmt", "e4m3")
    _require(section, "expert_dtype", "fp8")
    ignored = [*section.names("ignored_layers"), *section.names("modules_to_not_convert")]
    return Scheme([Group(None, _read_block(section, "weight_block_size"))], Names(ignored))


def _read_compressed_tensors(section: Config) -> Scheme:
    listed = section.section("config_groups")
    groups = [Config(listed.section(name).stored, {}, f"{name}.") for name in listed.stored]
    for group in groups:
        for operand in filter(group.has, ("weights", "input_activations")):
            kind = f"{group.get(f'{operand}.type') or 'int'}{group.size(f'{operand}.num_bits', 8)}"
            if kind != "float8":
                raise _refusal(f"compressed-tensors' {kind} {operand.replace('_', ' ')}")
        _require(group, "weights.symmetric", True)
        _require(group, "weights.strategy", "tensor", "channel", "block", "group")
        _require(group, "format", *_UNPACKED_FORMATS)
    _require(section, "format", *_UNPACKED_FORMATS)
    _require(section, "sparsity_config.format", "dense")
    _require(section, "transform_config", {})
    if not (groups := [group for group in groups if group.has("weights")]):
        raise _refusal("compressed-tensors, but no group of weights")
    narrow_inputs = all(group.has("input_activations") for group in groups)
    return Scheme([*map(_read_group, groups)], Names(section.names("ignore")), narrow_inputs)


def _read_group(group: Config) -> Group:
    targets, block = Names(group.names("targets")), _read_block(group, "weights.block_structure")
    if group.get("weights.strategy") == "group":
        block = 1, group.size("weights.group_size")
    return Group(None if targets.has_a_class else targets, block)


def _read_block(config: Config, key: str) -> Block | None:
    if not config.has(key):
        return None
    sides = config.indices(key)
    if len(sides) != 2 or 0 in sides:
        raise config_error(f"{config.prefix}{key} is {sides}, but must be two positive integers")
    return sides[0], sides[1]


def _require(config: Config, key: str, *supported: object) -> None:
    if config.has(key) and config.get(key) not in supported:
        raise _refusal(f"{key} set to {str(config.get(key))[:60]}")


def _refusal(what: str) -> ModelLoadError:
    return ModelLoadError(
        f"The config's quantization_config has {what}, but the only quantised checkpoints that "
        "Stateline runs are FP8 (E4M3), from compressed-tensors or with quant_method fp8. Use one "
        "of those, or the 16-bit checkpoint with quantization='fp8'."
    )
