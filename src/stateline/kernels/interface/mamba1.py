from typing import Protocol


class Mamba1Kernels(Protocol):
    pass
