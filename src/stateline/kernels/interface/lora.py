"""LoRA: each token's adapter adds x @ a.T @ b.T to a GEMM's result."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from stateline.kernels.lora_batch import LoRA


class LoRAKernels(Protocol):
    def add_lora(self, y: Tensor, x: Tensor, lora: LoRA) -> None:
        """Add each token's adapter to `y`, in place. A token without one keeps its bits."""

    def start_lora(self, x: Tensor, lora: LoRA, /) -> Callable[[Tensor], None]:
        """`add_lora` in two halves, to go around the GEMM. The second takes its result."""
        return lambda y: self.add_lora(y, x, lora)

    def lora_linear(self, x: Tensor, weight: Tensor, lora: LoRA, /) -> Tensor:
        """x @ weight.T, with each token's adapter."""
