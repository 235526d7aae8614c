"""RoPE, the KV write and decode attention of attention.cpp. Prompts and FP8 KV go to PyTorch."""

import torch
from torch import Tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.cpp.fields import address, kv_batch, only_decodes, paged_kv, rows
from stateline.kernels.cpp.library import kernel
from stateline.kernels.interface.attention import HeadNorms
from stateline.kernels.step import Step
from stateline.kernels.torch import attention


class CppAttention(attention.TorchAttention):
    def causal(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        if not (step.once(only_decodes) and _suits(query, kv)):
            return super().causal(query, kv, scale, step)
        y = torch.zeros(query.shape, dtype=query.dtype)
        kernel("attention", "attend", query.dtype, query.dtype)(
            torch.get_num_threads(), query.shape[1], step.first_key, *rows(query), float(scale),
            *paged_kv(kv), *step.once(kv_batch), y.data_ptr(),
        )  # fmt: skip
        return y


def rope_and_store(
    qkv: Tensor,
    norms: HeadNorms | None,
    angles: Tensor | None,
    kv: PagedKV,
    step: Step,
    fixed_scales: Tensor | None = None,
) -> Tensor:
    if not _suits(qkv, kv):
        return attention.rope_and_store(qkv, norms, angles, kv, step, fixed_scales)
    query_norm, key_norm, eps, offset = norms or (None, None, 0, 0)
    heads = qkv.shape[1] - 2 * kv.keys.shape[2]
    kernel("attention", "rope_and_store", qkv.dtype, qkv.dtype)(
        qkv.shape[0], heads, *rows(qkv), address(query_norm), address(key_norm), float(eps),
        float(offset), address(angles), 0 if angles is None else angles.shape[2],
        step.kv_slots.data_ptr(), *paged_kv(kv),
    )  # fmt: skip
    return qkv[:, :heads]


def _suits(heads: Tensor, kv: PagedKV) -> bool:
    return heads.dtype is kv.keys.dtype and heads.stride()[1:] == (kv.keys.shape[3], 1)
