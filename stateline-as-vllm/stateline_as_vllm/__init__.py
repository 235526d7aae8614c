"""Answers `import vllm` with Stateline, where vLLM isn't installed.

No file is named `vllm`, so none can overwrite vLLM's. A .pth file adds a finder after all of
Python's own, so a real vLLM is always found first. Every Python process imports this module as it
starts, so it imports next to nothing.
"""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

VLLM_VERSION = "0.36.0"  # whose interface Stateline follows

# Each of these has the names of Stateline's module in the same place.
_MIRRORED = {
    "vllm",
    "vllm.engine",
    "vllm.engine.arg_utils",
    "vllm.engine.async_llm_engine",
    "vllm.entrypoints",
    "vllm.entrypoints.llm",
    "vllm.inputs",
    "vllm.logprobs",
    "vllm.lora",
    "vllm.lora.request",
    "vllm.outputs",
    "vllm.sampling_params",
    "vllm.utils",
    "vllm.v1",
    "vllm.v1.engine",
    "vllm.v1.engine.async_llm",
    "vllm.v1.metrics",
    "vllm.v1.metrics.reader",
}
# These have the names of `weight_transfer`, which TRL imports.
_FOR_TRAINERS = {
    "vllm.distributed.weight_transfer.base",
    "vllm.distributed.weight_transfer.clients",
    "vllm.distributed.weight_transfer.inproc_engine",
    "vllm.distributed.weight_transfer.nccl_common",
    "vllm.distributed.weight_transfer.nccl_engine",
    "vllm.distributed.weight_transfer.packed_tensor",
    "vllm.utils.network_utils",
}
_EMPTY = {"vllm.distributed", "vllm.distributed.weight_transfer", "vllm.entrypoints.openai"}
_SERVER = "vllm.entrypoints.openai.api_server"  # which charts run with `python -m`


class Finder:
    """Finds and loads the `vllm` modules, and reports a version for `importlib.metadata`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("vllm.") and has_real_vllm():
            return None  # a real vLLM's missing submodule stays missing
        if name == _SERVER:
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, f"{__path__[0]}/api_server.py")
        if name in _MIRRORED | _FOR_TRAINERS | _EMPTY:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _MIRRORED:
            ours = import_module("stateline" + module.__name__.removeprefix("vllm"))
            vars(module).update(__getattr__=lambda name: _public(ours, name), __dir__=ours.__dir__)
        if module.__name__ in _FOR_TRAINERS:
            ours = import_module(f"{__name__}.weight_transfer")
            vars(module).update(__getattr__=lambda name: _public(ours, name))
        if module.__name__ == "vllm":
            vars(module).update(__version__=VLLM_VERSION)

    def find_distributions(self, context: "DistributionFinder.Context") -> "Iterator[Distribution]":
        """Answer only who asks for vLLM by name, as frameworks do to check its version."""
        from importlib.metadata import Distribution

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                metadata = f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_VERSION}\n"
                return metadata if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return path

        if context.name == "vllm" and not has_real_vllm():
            yield StandIn()


def _public(ours: ModuleType, name: str) -> object:
    """Stateline's submodules are withheld, so that only the finder decides which ones exist."""
    value = getattr(ours, name)
    if not isinstance(value, ModuleType):
        return value
    if (mirror := "vllm" + value.__name__.removeprefix("stateline")) in _MIRRORED:
        return import_module(mirror)
    raise AttributeError(f"Stateline, which stands in for vLLM here, has no {name!r}.")


def has_real_vllm() -> bool:
    others = (finder for finder in sys.meta_path if not isinstance(finder, Finder))
    return any(finder.find_spec("vllm", None) for finder in others)


def install() -> None:
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.append(Finder())
