"""Copies to the device that never wait for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def staged(values: Any, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """`values` on the host, pinned if need be: a copy from other memory blocks."""
    tensor = torch.from_numpy(np.require(values, dtype, ["C", "W"]))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)
