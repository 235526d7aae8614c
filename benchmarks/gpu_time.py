"""How long a GPU is busy, and with which kernels."""

from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import profile


def busy_seconds(profiler: profile) -> Counter[str]:
    """Return each kernel's part of the time in which any kernel ran.

    Kernels overlap under PDL and on several streams, so each is charged only from the end of the
    one before. The raw events are read, since `events()` takes minutes over a long workload.
    """
    kernels = sorted(
        (event.start_ns(), event.end_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == DeviceType.CUDA
    )
    seconds, busy_until = Counter(), 0
    for start, end, name in kernels:
        seconds[name[:60]] += max(end - max(start, busy_until), 0) / 1e9
        busy_until = max(busy_until, end)
    return seconds
