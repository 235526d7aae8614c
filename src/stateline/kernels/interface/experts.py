from typing import Protocol


class ExpertKernels(Protocol):
    pass
