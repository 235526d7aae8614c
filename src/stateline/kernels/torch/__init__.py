"""The PyTorch kernel backend: the CPU's path, and a reference on any device."""

from torch import Tensor

from stateline.kernels.interface import Kernels
from stateline.kernels.interface.attention import AttentionBackend
from stateline.kernels.lora_batch import LoRA
from stateline.kernels.torch import (
    conv,
    delta_net,
    dense,
    drafts,
    experts,
    gemm,
    latent_attention,
    lora,
    mamba1,
    mamba2,
    sampling,
    spans,
    state,
)
from stateline.kernels.torch.attention import TorchAttention, rope_and_store, rotate


class TorchKernels(Kernels):
    """Every operation in plain PyTorch."""

    name = "torch"
    attention: AttentionBackend = TorchAttention()
    causal_conv = staticmethod(conv.causal_conv)
    delta_net_scan = staticmethod(delta_net.delta_net_scan)
    activate = staticmethod(dense.activate)
    adapted_gate = staticmethod(dense.adapted_gate)
    add_norm = staticmethod(dense.add_norm)
    gated_rms_norm = staticmethod(dense.gated_rms_norm)
    accept_drafts = staticmethod(drafts.accept_drafts)
    expand_rows = staticmethod(drafts.expand_rows)
    lookup_ngrams = staticmethod(drafts.lookup_ngrams)
    shift_tokens = staticmethod(drafts.shift_tokens)
    trim_drafts = staticmethod(drafts.trim_drafts)
    run_experts = staticmethod(experts.run_experts)
    linear = staticmethod(gemm.linear)
    linear_add = staticmethod(gemm.linear_add)
    linear_by_head = staticmethod(gemm.linear_by_head)
    linear_into = staticmethod(gemm.linear_into)
    logits = staticmethod(gemm.logits)
    pack = staticmethod(gemm.pack)
    add_lora = staticmethod(lora.add_lora)
    prepare_inputs = staticmethod(spans.prepare_inputs)
    attend_to_latents = staticmethod(latent_attention.attend_to_latents)
    store_latents = staticmethod(latent_attention.store_latents)
    mamba1_scan = staticmethod(mamba1.mamba1_scan)
    mamba2_scan = staticmethod(mamba2.mamba2_scan)
    copy_pages = staticmethod(state.copy_pages)
    rope_and_store = staticmethod(rope_and_store)
    rotate = staticmethod(rotate)
    log_softmax = staticmethod(sampling.log_softmax)
    sample = staticmethod(sampling.sample)

    def lora_linear(self, x: Tensor, weight: Tensor, adapters: LoRA) -> Tensor:
        y = self.linear(x, weight, None)
        self.add_lora(y, x, adapters)
        return y
