"""A model's or a tokenizer's files, from a folder or from the hub."""

import glob
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from stateline.config.hf_config import Config
from stateline.console import logger
from stateline.errors import ModelLoadError
from stateline.loading.diagnosis import (
    ADAPTER_CONFIG,
    MERGE_ADAPTER,
    how_to_replace,
    read_bytes,
    refuse_gguf,
)
from stateline.loading.hub import HubSnapshot

# The file that holds or lists the weights, for each `load_format`, in order of preference.
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "consolidated.safetensors")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ENTRY_FILES = {"safetensors": _SAFETENSORS, "pt": _PICKLES, "auto": _SAFETENSORS + _PICKLES}
_INDEX = ".index.json"


class Checkpoint(NamedTuple):
    """One whole copy of a model's weights: a single file, or an index and its shards."""

    name: str  # of that file, or of the index
    paths: list[Path]
    weight_map: dict[str, Path]  # the shard that the index names for each tensor


@dataclass(frozen=True)
class ModelFiles:
    """Finds and reads a model's files.

    For a hub name, `folder` has the configs and the tokenizer. Weights are downloaded on demand.
    """

    name: str
    folder: Path
    snapshot: HubSnapshot | None = None

    @classmethod
    def open(
        cls, name_or_folder: str, revision: str | None = None, download_dir: str | None = None
    ) -> "ModelFiles":
        path = Path(os.path.expanduser(name_or_folder))  # noqa: PTH111 (Path's raises for ~nobody)
        if name_or_folder and path.is_dir():
            return cls(name_or_folder, path.absolute())
        refuse_gguf(name_or_folder, [name_or_folder])
        if path.is_file():
            raise ModelLoadError(f"{path} is a file. Give the folder that holds the model.")
        snapshot = HubSnapshot.with_small_files(name_or_folder, revision, download_dir)
        return cls(name_or_folder, snapshot.folder, snapshot)

    def warn_of_unused_revision(self, argument: str, revision: str | None) -> None:
        if revision is not None and self.snapshot is None:
            logger.warning(
                f"{argument}={revision!r} has no effect: {self.name} is a folder, and is read as "
                "it is."
            )

    @cached_property
    def config(self) -> dict[str, Any]:
        if path := self._find("config.json", download=True):
            return self._with_modelopt_config(read_json(path))
        self.refuse_other_formats()
        raise ModelLoadError(
            f"{self.name} has no config.json. Give a model in the transformers or "
            "state-spaces format: the folder that holds config.json, or its hub name."
        )

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        paths = self.small_files("generation_config.json")
        return read_json(paths[0]) if paths else {}

    @cached_property
    def image_processor_config(self) -> dict[str, Any] | None:
        # transformers 5 saves it inside the first file, and may leave an older second one.
        for path in self.small_files("processor_config.json"):
            if section := read_json(path).get("image_processor"):
                return section
        paths = self.small_files("preprocessor_config.json")
        return read_json(paths[0]) if paths else None

    def image_settings(self, load_format: str) -> dict[str, Any] | None:
        """The image processor's config. Random weights need none, and then get an empty one."""
        settings = self.image_processor_config
        return {} if settings is None and load_format == "dummy" else settings

    def has(self, pattern: str) -> bool:
        """Whether the model has such a small file, cached or not."""
        return bool(self._glob(pattern) or (self.snapshot and self.snapshot.lacks(pattern)))

    def small_files(self, pattern: str) -> list[Path]:
        """Return the files that match. One that isn't cached is an error, and not just absent."""
        if self.snapshot and self.snapshot.lacks(pattern):
            raise ModelLoadError(
                f"{self.name} isn't fully cached: it needs {pattern}, and the hub can't be "
                "reached. Run once with a connection and without HF_HUB_OFFLINE."
            )
        return self._glob(pattern)

    def checkpoints(self, load_format: str) -> list[Checkpoint]:
        """Find the weights, and download them if need be.

        Saving into a used folder can leave both a single file and an index with its shards. Then
        both are returned, the shards first, since nothing says which is the newer.
        """
        first = self._first_checkpoint(load_format)
        single = first.name.removesuffix(_INDEX)
        file, index = self._find(single), self._find(single + _INDEX)
        if not (file and index):
            return [first, *self._newer_pickles(first, load_format)]
        try:
            sharded = self._checkpoint(index, download=True)
        except ModelLoadError as error:
            logger.warning(f"Loading {single}, and not the index beside it: {error}")
            return [first]
        return [sharded] if file in sharded.paths else [sharded, Checkpoint(single, [file], {})]

    def weight_files(self, load_format: str) -> list[Path]:
        """Return every file that the weights may come from, downloaded if need be."""
        return [path for checkpoint in self.checkpoints(load_format) for path in checkpoint.paths]

    def refuse_other_formats(self) -> None:
        """Say so if a file is missing because this is an adapter, or a model in GGUF."""
        names = {path.name for path in self._glob("*")}
        names.update(self.snapshot.filenames() if self.snapshot else ())
        if names.intersection(ENTRY_FILES["auto"]):
            return
        if adapter := self._find(ADAPTER_CONFIG):
            base = read_json(adapter).get("base_model_name_or_path") or "another model"
            raise ModelLoadError(f"{self.name} is an adapter for {base}. {MERGE_ADAPTER}")
        refuse_gguf(self.name, names)

    def _with_modelopt_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Add hf_quant_config.json, which config.json may repeat in whole or in part."""
        if not (path := self._find("hf_quant_config.json")):
            return config
        stored = Config(config, {}).section("quantization_config").stored
        if not str(stored.get("quant_method") or "modelopt").startswith("modelopt"):
            return config
        content = read_json(path)
        section = Config(content, {}).section("quantization").stored or content
        return config | {"quantization_config": {"quant_method": "modelopt", **stored, **section}}

    def _newer_pickles(self, first: Checkpoint, load_format: str) -> list[Checkpoint]:
        """Return the PyTorch files that were saved after a folder's safetensors, if any were."""
        if self.snapshot or load_format != "auto" or first.name in _PICKLES:
            return []
        saved = max(path.stat().st_mtime for path in first.paths)
        for entry in filter(None, map(self._find, _PICKLES)):
            with suppress(ModelLoadError, OSError):
                if entry.stat().st_mtime > saved:
                    return [self._checkpoint(entry, download=False)]
        return []

    def _first_checkpoint(self, load_format: str) -> Checkpoint:
        """Find a checkpoint. One that is all on disk comes first, since it needs no network."""
        entry_files = ENTRY_FILES[load_format]
        if self.snapshot:
            for entry in filter(None, map(self._find, entry_files)):
                with suppress(ModelLoadError):
                    return self._checkpoint(entry, download=False)
        for name in entry_files:
            if found := self._find(name, download=True):
                return self._checkpoint(found, download=True)
        self.refuse_other_formats()
        if shards := self._glob("*-of-*.safetensors"):
            raise ModelLoadError(
                f"{self.name} has shards, such as {shards[0].name}, but not the index that lists "
                "them. Copy model.safetensors.index.json too, and use load_format='auto'."
            )
        raise ModelLoadError(
            f"{self.name} has no weights for load_format={load_format!r}: looked for "
            f"{', '.join(entry_files)}. Add them, or choose another "
            "load_format; 'dummy' runs on random weights."
        )

    def _checkpoint(self, entry: Path, *, download: bool) -> Checkpoint:
        if not entry.name.endswith(_INDEX):
            return Checkpoint(entry.name, [entry], {})
        weight_map = _read_weight_map(entry)
        names = sorted(set(weight_map.values()))
        shards = {name: path for name in names if (path := self._find(name, download=download))}
        if missing := [name for name in names if name not in shards]:
            raise ModelLoadError(
                f"{self.name} lacks {len(missing)} of the {len(names)} files that {entry.name} "
                f"lists, first {missing[0]}. Download or copy the model again."
            )
        paths = {tensor: shards[name] for tensor, name in weight_map.items()}
        return Checkpoint(entry.name, list(shards.values()), paths)

    def _find(self, name: str, *, download: bool = False) -> Path | None:
        path = self.folder / name
        if not self.snapshot:
            return path if os.path.lexists(path) else None  # reading explains a broken link
        if path.is_file():
            return path
        return self.snapshot.cached(name) or (self.snapshot.fetch(name) if download else None)

    def _glob(self, pattern: str) -> list[Path]:
        """List files and broken links, but not hidden files, such as macOS's ._ companions."""
        names = glob.glob(pattern, root_dir=self.folder)  # noqa: PTH207
        return [self.folder / name for name in sorted(names)]


def read_text(path: Path) -> str:
    """Read a model's text file, with or without a byte order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelLoadError(f"{path} is not in UTF-8. {how_to_replace(path)}") from error


def read_json(path: Path) -> dict[str, Any]:
    raw = read_bytes(path)
    try:
        content = json.loads(raw, object_hook=_decode_float)
    except ValueError as error:
        raise ModelLoadError(
            f"{path} is not valid JSON ({error}). {how_to_replace(path)}"
        ) from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object. {how_to_replace(path)}")
    return content


def _decode_float(value: dict[str, Any]) -> Any:
    """Decode {"__float__": "Infinity"}, which is how transformers saves infinity."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


def _read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelLoadError(f"{index} has no weight_map. Download or copy the model again.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise ModelLoadError(
                f"{index} lists {name!r}, which is not a file in the model's folder. Keep the "
                "shards beside their index, and list them by name."
            )
    return weight_map
