"""Reads the folder of a PEFT adapter, whole and once, so that its files may then change or go."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from stateline.config import checks
from stateline.errors import InvalidArgumentError
from stateline.frontend.adapters.peft_config import PeftConfig
from stateline.frontend.adapters.peft_tensors import match_factors
from stateline.loading.diagnosis import ADAPTER_CONFIG, how_to_replace, read_bytes
from stateline.loading.files import ModelFiles, read_json
from stateline.protocol.adapters import Adapter, LoRATargets

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_BFLOAT16_EXPONENT = 0x7F80


def find_adapter(name_or_folder: str, download_dir: str | None) -> Path:
    """Return the folder that holds the adapter, which is downloaded if it has a hub name."""
    files = ModelFiles.open(name_or_folder, download_dir=download_dir)
    if not files.has(ADAPTER_CONFIG):
        raise InvalidArgumentError(
            f"{name_or_folder} has no {ADAPTER_CONFIG}. Give a folder that PEFT has saved."
        )
    if files.snapshot and not files.snapshot.cached(ADAPTER_WEIGHTS):
        files.snapshot.fetch(ADAPTER_WEIGHTS)
    if not files.has(ADAPTER_WEIGHTS):
        raise InvalidArgumentError(
            f"{name_or_folder} has no {ADAPTER_WEIGHTS}. A pickle, adapter_model.bin, isn't read: "
            "load it with PEFT, and save it again."
        )
    return files.folder


def read_adapter(folder: Path, targets: LoRATargets) -> Adapter:
    config, path = PeftConfig(read_json(folder / ADAPTER_CONFIG)), folder / ADAPTER_WEIGHTS
    content = read_bytes(path)
    try:
        stored = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise InvalidArgumentError(
            f"{path} is truncated or damaged ({error}). {how_to_replace(path)}"
        ) from error
    factors = match_factors({name: _array(name, it) for name, it in stored}, config, targets)
    digest = hashlib.sha256(content)
    digest.update(repr([(name, own.scale) for name, own in factors.items()]).encode())
    return Adapter(digest.digest(), factors)


def _array(name: str, stored: dict[str, Any]) -> np.ndarray:
    dtype = checks.one_of(f"The dtype of {name[:200]}", stored["dtype"], _DTYPES)
    array = np.frombuffer(stored["data"], _DTYPES[dtype]).reshape(stored["shape"])
    finite = ~array & _BFLOAT16_EXPONENT if dtype == "BF16" else np.isfinite(array)
    if not finite.all():
        raise InvalidArgumentError(f"{name[:200]} holds a NaN or an infinity.")
    return array
