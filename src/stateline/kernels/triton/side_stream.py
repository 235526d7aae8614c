"""Multi-stream overlap: small kernels that wait on latency run beside the main stream's."""

from collections.abc import Callable
from functools import cache

import torch

from stateline.kernels.interface.basic import Result


def start_beside(work: Callable[[], Result]) -> Callable[[], Result]:
    """Only a CUDA graph gets a second stream. In an eager step, its events would cost the host
    more than the device saves."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        result = work()
        return lambda: result

    main = torch.cuda.current_stream()
    side = _side_stream(main.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = work()

    def finish() -> Result:
        main.wait_stream(side)
        return result

    return finish


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
