"""Measures a reference's rounding noise, and compares errors with it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PRECISIONS = ("float32", "float16", "bfloat16", "fp8")  # finest first

# Two correct programs round at different places, and both sides of a comparison may round. So an
# error may be this many times the noise. docs/accuracy.md has the ratios measured on either side.
ALLOWANCE = 4.0

# Each pairs a quantile of the errors with one of the noise. The noise's is the higher, so that a
# rare large error, which both have, doesn't count against the side that has a few more of them.
_LARGE = 0.97
_QUANTILES = ((0.5, 0.75), (0.9, _LARGE))
_WORST = (1.0, 1.0)


class Measure(NamedTuple):
    """An error, beside the rounding noise at the matching quantile."""

    error: float
    noise: float

    @property
    def ratio(self) -> float:
        return self.error / self.noise

    @property
    def is_rounding(self) -> bool:
        return self.ratio <= ALLOWANCE


def coarsest(*precisions: str) -> str:
    return max(precisions, key=PRECISIONS.index)


def measure(
    errors: Tensor, noise: Tensor, *, spare_outliers: bool, decoded: Tensor | None = None
) -> Measure:
    """Compare the typical, the large and the largest of each, and return the worst case.

    With experts, a near-tie in a router sends a token elsewhere, so no single token proves a fault.
    The errors that `decoded` marks are then judged apart too, or the prompts would drown them.
    """
    if not errors.isfinite().all():
        return Measure(torch.inf, noise.median().item())
    quantiles = _QUANTILES if spare_outliers else (*_QUANTILES, _WORST)
    measures = [
        Measure(errors.quantile(of_errors).item(), noise.quantile(of_noise).item())
        for of_errors, of_noise in quantiles
    ]
    if spare_outliers and decoded is not None and decoded.any():
        measures.append(Measure(errors[decoded].median().item(), noise.quantile(_LARGE).item()))
    return max(measures, key=lambda each: each.ratio)


def working_dtype(precision: str) -> str:
    return "bfloat16" if precision == "fp8" else precision


def one_rounding(precision: str) -> float:
    """Return the relative error of rounding once, which is the floor for any noise."""
    return torch.finfo(getattr(torch, working_dtype(precision))).eps / 4


def disturb_last_bits(model: nn.Module) -> None:
    """Randomly perturb the last bit of every module's float32 output, and of every buffer.

    All later roundings then fall anew, which shows their size with no wider dtype to compare with.
    """
    generator = torch.Generator().manual_seed(0)

    def disturb(x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.dtype == torch.float32):
            return x
        signs = torch.randint(2, x.shape, generator=generator, dtype=torch.int8) * 2 - 1
        return x + x * signs.to(x.device) * torch.finfo(x.dtype).eps

    for module in model.modules():
        module.register_forward_hook(lambda _, __, output: disturb(output))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, disturb(buffer))


def round_inputs_to_fp8(linears: Iterable[nn.Module]) -> None:
    for linear in linears:
        linear.register_forward_pre_hook(lambda _, given: (round_to_fp8(given[0]), *given[1:]))


def round_to_fp8(x: Tensor) -> Tensor:
    """Quantize to FP8, with a scale for each row, and dequantize."""
    fp8 = torch.float8_e4m3fn
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / torch.finfo(fp8).max
    return ((x / scales).to(fp8).float() * scales).to(x.dtype)
