"""The batch-invariant backend for a CPU."""

from functools import partial

from torch import Tensor

from stateline.kernels.interface.basic import SplitKPartials
from stateline.kernels.invariant import cpu_ops
from stateline.kernels.invariant.cpu_recurrences import CpuRecurrences
from stateline.kernels.torch import experts, latent_attention, lora
from stateline.kernels.torch.attention import TorchAttention


class InvariantCppKernels(CpuRecurrences):
    """The C++ backend, with no sum whose order follows the batch."""

    batch_invariant = True
    attention = TorchAttention(cpu_ops.sdpa)
    attend_to_latents = staticmethod(partial(latent_attention.attend_to_latents, using=attention))
    linear = staticmethod(cpu_ops.linear)
    linear_by_head = staticmethod(cpu_ops.linear_by_head)
    logits = staticmethod(cpu_ops.logits)
    activate = staticmethod(cpu_ops.activate)
    adapted_gate = staticmethod(cpu_ops.adapted_gate)
    gated_rms_norm = staticmethod(cpu_ops.gated_rms_norm)
    run_experts = staticmethod(partial(experts.run_experts, ops=cpu_ops.OPS))
    add_lora = staticmethod(partial(lora.add_lora, linear=cpu_ops.linear))

    @staticmethod
    def pack(weight: Tensor) -> Tensor:
        return weight

    @staticmethod
    def linear_add(residual: Tensor, x: Tensor, weight: Tensor) -> SplitKPartials:
        return SplitKPartials(cpu_ops.linear(x, weight, None)[None])

    @staticmethod
    def linear_into(y: Tensor, columns: Tensor, x: Tensor, weight: Tensor) -> None:
        y.index_add_(1, columns, cpu_ops.linear(x, weight, None))
