from functools import cache
from typing import Literal

import torch


@cache
def stream_for(purpose: Literal["capture", "stagger"], device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
