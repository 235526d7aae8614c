"""The Triton kernel backend: the GPU's path.

No kernel is specialised on a length or a count, so that nothing compiles after the warm-up.
"""

from stateline.kernels.interface import Kernels
from stateline.kernels.interface.attention import AttentionBackend
from stateline.kernels.interface.basic import NormGemv
from stateline.kernels.interface.experts import AddExpertsAndNorm, AddTokenExperts
from stateline.kernels.torch.gemm import linear_by_head
from stateline.kernels.torch.sampling import log_softmax
from stateline.kernels.triton import (
    conv,
    delta_net,
    delta_net_fused,
    dense,
    drafts,
    experts,
    experts_gemv,
    gemm,
    gemv,
    latent_attention,
    lora,
    mamba1,
    mamba2,
    rope,
    sampling,
    side_stream,
    spans,
    state,
)
from stateline.kernels.triton.attention import TritonAttention


class TritonKernels(Kernels):
    """Every operation as Triton kernels, with cuBLAS for the larger GEMMs."""

    name = "triton"
    attention: AttentionBackend = TritonAttention()
    causal_conv = staticmethod(conv.causal_conv)
    delta_net_scan = staticmethod(delta_net.delta_net_scan)
    scan_delta_net_layer = staticmethod(delta_net.scan_delta_net_layer)
    decode_delta_net_layer = staticmethod(delta_net_fused.decode_delta_net_layer)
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
    takes_shared_matrices = staticmethod(experts.takes_shared_matrices)
    prefetch_experts = staticmethod(experts.prefetch_experts)
    add_token_experts: AddTokenExperts | None = staticmethod(experts_gemv.add_token_experts)
    add_experts_and_norm: AddExpertsAndNorm | None = staticmethod(experts.add_experts_and_norm)
    linear = staticmethod(gemm.linear)
    linear_add = staticmethod(gemm.linear_add)
    linear_add_before = staticmethod(gemm.linear_add_before)
    linear_by_head = staticmethod(linear_by_head)
    linear_into = staticmethod(gemm.linear_into)
    logits = staticmethod(gemm.logits)
    pack = staticmethod(gemm.pack)
    norm_gemv: NormGemv | None = staticmethod(gemv.norm_gemv)
    add_lora = staticmethod(lora.add_lora)
    start_lora = staticmethod(lora.start_lora)
    lora_linear = staticmethod(lora.lora_linear)
    start_beside = staticmethod(side_stream.start_beside)
    prepare_inputs = staticmethod(spans.prepare_inputs)
    attend_to_latents = staticmethod(latent_attention.attend_to_latents)
    store_latents = staticmethod(latent_attention.store_latents)
    mamba1_scan = staticmethod(mamba1.mamba1_scan)
    mamba2_scan = staticmethod(mamba2.mamba2_scan)
    copy_pages = staticmethod(state.copy_pages)
    rope_and_store = staticmethod(rope.rope_and_store)
    rotate = staticmethod(rope.rotate)
    log_softmax = staticmethod(log_softmax)
    sample = staticmethod(sampling.sample)
