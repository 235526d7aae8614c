from typing import Protocol


class DeltaNetKernels(Protocol):
    pass
