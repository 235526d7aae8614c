"""How FP8 keys and values are stored: as E4M3 bytes, with a scale for each head of each token.

A scale is a bfloat16. It is the checkpoint's if there is one, and else maps the head's largest
value to E4M3's largest, so that it needs no calibration.

A head's two halves are interleaved: each 16-bit word has a channel of both. A GPU can transpose
words on their way from shared memory to the tensor cores, but would move bytes one at a time.
"""

import torch
from torch import Tensor

FP8_MAX = 448.0
LEAST_SCALE = 2.0**-60  # of a head of zeros
MOST_SCALE = 128.0  # values saturate at 57,344, which float16 holds
PREFILL_SCRATCH_BYTES = 256 * 2**20  # for one layer's KV of a step's long prompts, dequantized


def quantize_kv(heads: Tensor, fixed_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the bytes and scales of [..., channel]. A fixed scale of zero stands for none."""
    heads = torch.stack(heads.float().chunk(2, -1), -1).flatten(-2)
    scales = heads.abs().amax(-1) / FP8_MAX
    if fixed_scales is not None:
        scales = fixed_scales.where(fixed_scales > 0, scales)
    scales = scales.clamp(LEAST_SCALE, MOST_SCALE).bfloat16()
    stored = (heads / scales[..., None]).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return stored.view(torch.uint8), scales


def dequantize_kv(stored: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # In a float16's places, the bits are 1/256 of the value. A CPU's own cast is far slower.
    words = stored.view(torch.int16)
    bits = torch.cat((words << 8, words), -1).bitwise_right_shift_(1).bitwise_and_(~0x407F)
    return bits.view(torch.float16).float().mul_(scales[..., None] * 256).to(dtype)
