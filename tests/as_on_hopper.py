"""Gives the CPU's backend the shortcuts of a GPU's, so that the layers' side of them is tested."""

from unittest import mock

from stateline.kernels.cpp import CppKernels
from stateline.kernels.interface.basic import SplitKPartials


def add_to_the_residual(residual, x, weight):
    residual += CppKernels.linear(x, weight, None)
    return SplitKPartials(x.new_empty(0, *residual.shape))


def norm_gemv(x, norm, weight, activation, gated):
    y = CppKernels.linear(CppKernels.add_norm(x, 1.0, None, norm), weight, None)
    y, factor = y.chunk(2, dim=1) if gated else (y, None)
    return CppKernels.activate(y, activation, factor) if activation else y


def fuse(monkeypatch):
    """Return a record of the calls to `norm_gemv`."""
    monkeypatch.setattr(CppKernels, "linear_add", staticmethod(add_to_the_residual))
    monkeypatch.setattr(CppKernels, "norm_gemv", mock.Mock(wraps=norm_gemv))
    return CppKernels.norm_gemv
