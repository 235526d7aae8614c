"""A model's or a tokenizer's files, from a folder or from the hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stateline.console import logger
from stateline.errors import ModelLoadError
from stateline.loading.hub import Snapshot

# The file that holds or lists the weights, for each `load_format`, in order of preference.
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "consolidated.safetensors")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ENTRY_FILES = {"safetensors": _SAFETENSORS, "pt": _PICKLES, "auto": _SAFETENSORS + _PICKLES}


@dataclass(frozen=True)
class ModelFiles:
    """For a hub name, `folder` has the configs and the tokenizer; weights come when asked for."""

    name: str
    folder: Path
    snapshot: Snapshot | None = None

    @classmethod
    def open(
        cls, name_or_folder: str, revision: str | None = None, download_dir: str | None = None
    ) -> "ModelFiles":
        path = Path(name_or_folder).expanduser()
        if path.is_file():
            raise ModelLoadError(f"{path} is a file. Give the folder that holds the model.")
        if name_or_folder and path.is_dir():
            return cls(name_or_folder, path.absolute())
        snapshot = Snapshot.with_small_files(name_or_folder, revision, download_dir)
        return cls(name_or_folder, snapshot.folder, snapshot)

    def warn_of_unused_revision(self, argument: str, revision: str | None) -> None:
        if revision is not None and self.snapshot is None:
            logger.warning(
                "%s=%r has no effect: %s is a folder, and is read as it is.",
                argument,
                revision,
                self.name,
            )

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        if not path.is_file():
            raise ModelLoadError(
                f"{self.name} has no config.json. Give a model in the transformers or "
                "state-spaces format: the folder that holds config.json, or its hub name."
            )
        return read_json(path)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.is_file() else {}

    def weight_files(self, load_format: str) -> list[Path]:
        """The files of one copy of the weights, downloaded if need be."""
        entry = self._first_of(ENTRY_FILES[load_format])
        if entry is None:
            raise ModelLoadError(
                f"{self.name} has no weights for load_format={load_format!r}: looked for "
                f"{', '.join(ENTRY_FILES[load_format])}. Add them, or choose another "
                "load_format; 'dummy' runs on random weights."
            )
        if entry.suffix != ".json":
            return [entry]
        shards = _shard_names(entry)
        if missing := [name for name in shards if self._first_of([name]) is None]:
            raise ModelLoadError(
                f"{self.name} lacks {len(missing)} of the {len(shards)} files that {entry.name} "
                f"lists, first {missing[0]}. Download or copy the model again."
            )
        return [self.folder / name for name in shards]

    def _first_of(self, names: Sequence[str]) -> Path | None:
        """Prefers a file on disk, so that a cached model needs no network and no second format."""
        for name in names:
            if (self.folder / name).is_file():
                return self.folder / name
        for name in names:
            if self.snapshot and self.snapshot.fetch(name):
                return self.folder / name
        return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_float)
    except OSError as error:
        raise ModelLoadError(f"Can't read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ModelLoadError(
            f"{path} is not valid JSON ({error}). Correct it, or download it again."
        ) from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return content


def _decode_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}; published files have it bare."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelLoadError(f"{index} has no weight_map. Download or copy the model again.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise ModelLoadError(
                f"{index} lists {name!r}, which is not a file in the model's folder. Keep the "
                "shards beside their index, and list them by name."
            )
    return sorted(set(weight_map.values()))
