"""Makes the codes and scales of a `PackedMatrix`, from a checkpoint's or from plain values."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.interface.fp8 import FP8, FP8_MAX
from stateline.kernels.interface.packed import FP4_SCALE_SHIFT, FP4_VALUES
from stateline.quantization.quant_method import Tensors

NVFP4_GROUP, MXFP4_GROUP = 16, 32
_E4M3_TO_E5M3 = 2.0**7  # times this, every E4M3 is exactly a normal E5M3, or zero
_E8M0_BIAS, _E5M3_BIAS, _E5M3_LARGEST = 127, 15, 30  # exponents
_TINY = 1e-20  # the scale of a group of zeros


def unpack(words: Tensor, bits: int) -> Tensor:
    """Split integers of any size into a uint8 for each code. The lowest bits come first."""
    codes = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes[..., ::2] | codes[..., 1::2] << 4


def nvfp4_scales(scales: Tensor) -> Tensor:
    """Convert E4M3 scales to E5M3. `nvfp4_row_scales` makes up for the factor between them."""
    # Moved into a float16's places, the bits are 1/256 of the value. A cast is far slower on a CPU.
    shifted = ((scales.view(torch.uint8) & 0x7F).short() << 7).view(torch.float16)
    exact = shifted * (256 * _E4M3_TO_E5M3)
    return (exact.view(torch.int16) >> FP4_SCALE_SHIFT).to(torch.uint8)


def nvfp4_row_scales(global_scale: Tensor) -> Tensor:
    return global_scale.float() / _E4M3_TO_E5M3


def mxfp4_scales(exponents: Tensor) -> Tensor:
    """Convert E8M0 scales to E5M3, relative to each row's largest. Under 2**-29 of it is zero."""
    exponents = exponents.view(torch.uint8).short()
    relative = exponents - exponents.amax(-1, keepdim=True) + _E5M3_LARGEST
    return (relative.clamp_(min=0) << 3).to(torch.uint8)


def mxfp4_row_scales(exponents: Tensor) -> Tensor:
    largest = exponents.view(torch.uint8).amax(-1, keepdim=True).float()
    return torch.exp2(largest - _E8M0_BIAS - (_E5M3_LARGEST - _E5M3_BIAS))


def round_to_integers(values: Tensor, bits: int, group_size: int, has_zeros: bool) -> Tensors:
    """Round to nearest, with scales that span each group's values."""
    groups, most = _in_groups(values, group_size), 2**bits - 1
    low, high = groups.aminmax(dim=-1, keepdim=True)
    if has_zeros:
        low, high = low.clamp(max=0), high.clamp(min=0)
        scales = ((high - low) / most).clamp_(min=_TINY)
        zeros = (-low / scales).round_()
    else:
        scales = (torch.maximum(-low, high) / (most // 2)).clamp_(min=_TINY)
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    codes = (groups / scales).round_().add_(zeros).clamp_(0, most).to(torch.uint8)
    weight = pack(codes.flatten(-2)[..., : values.shape[-1]], bits)
    rounded = {"weight": weight, "scales": scales[..., 0]}
    return rounded | {"zeros": zeros[..., 0].to(torch.uint8)} if has_zeros else rounded


def round_to_fp4(values: Tensor, group_size: int) -> Tensors:
    """Round to nearest, as NVFP4 does, but with a global scale for each row."""
    groups = _in_groups(values, group_size)
    magnitudes = groups.abs()
    wanted = magnitudes.amax(-1) / FP4_VALUES[-1]
    global_scales = (wanted.amax(-1, keepdim=True) / FP8_MAX).clamp_(min=_TINY)
    scales = (wanted / global_scales).to(FP8)
    magnitudes /= (scales.float() * global_scales).clamp_(min=_TINY)[..., None]
    midpoints = groups.new_tensor([(low + high) / 2 for low, high in pairwise(FP4_VALUES)])
    codes = torch.bucketize(magnitudes, midpoints, out_int32=True).to(torch.uint8)
    codes |= (groups < 0).to(torch.uint8) << 3
    return {
        "weight": pack(codes.flatten(-2)[..., : values.shape[-1]], 4),
        "scales": nvfp4_scales(scales),
        "row_scales": nvfp4_row_scales(global_scales),
    }


def _in_groups(values: Tensor, size: int) -> Tensor:
    return F.pad(values.float(), (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))
