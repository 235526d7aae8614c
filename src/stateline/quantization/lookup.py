"""Finds the format that a checkpoint's config or the `quantization` argument asks for."""

import pkgutil

from stateline.config.engine import QUANT_FORMATS
from stateline.config.hf_config import Config
from stateline.errors import ModelLoadError
from stateline.quantization.quant_method import QuantConfig, UnsupportedFormatError

_KEYS = ("quantization_config", "compression_config", "text_config.quantization_config")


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
