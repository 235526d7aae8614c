"""The batch-invariant backend for a GPU."""

from functools import partial

from torch import Tensor

from stateline.kernels.interface.experts import ExpertWeights, SharedMatrices
from stateline.kernels.invariant import gemm, logprobs
from stateline.kernels.invariant.attention import InvariantAttention
from stateline.kernels.invariant.triton_recurrences import TritonRecurrences
from stateline.kernels.lora_batch import LoRA
from stateline.kernels.triton import experts, latent_attention, lora


class InvariantTritonKernels(TritonRecurrences):
    """The Triton backend, with no sum whose order follows the batch.

    Norms, RoPE and sampling give each token a program of its own, so they stay as they are.
    """

    batch_invariant = True
    norm_gemv = None
    add_token_experts = None
    attention = InvariantAttention()
    attend_to_latents = staticmethod(partial(latent_attention.attend_to_latents, invariant=True))
    linear = staticmethod(gemm.linear)
    linear_add = staticmethod(gemm.linear_add)
    linear_by_head = staticmethod(gemm.linear_by_head)
    linear_into = staticmethod(gemm.linear_into)
    logits = staticmethod(gemm.logits)
    log_softmax = staticmethod(logprobs.log_softmax)
    run_experts = staticmethod(partial(experts.run_experts, invariant=True))
    add_experts_and_norm = staticmethod(partial(experts.add_experts_and_norm, invariant=True))
    add_lora = staticmethod(partial(lora.add_lora, invariant=True))
    start_lora = staticmethod(partial(lora.start_lora, invariant=True))

    @staticmethod
    def takes_shared_matrices(x: Tensor, weights: ExpertWeights, shared: SharedMatrices) -> bool:
        return False

    @classmethod
    def lora_linear(cls, x: Tensor, weight: Tensor, lora: LoRA) -> Tensor:
        y = cls.linear(x, weight, None)
        cls.add_lora(y, x, lora)
        return y
