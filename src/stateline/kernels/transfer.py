"""Host-to-device copies that don't synchronise with the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def staged(values: Any, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """`values` as a host tensor, pinned for a GPU, since a copy from pageable memory blocks."""
    tensor = torch.from_numpy(np.require(values, dtype, ["C", "W"]))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)
