"""Gives the CPU's backend the shortcuts of a GPU's, so that the layers' side of them is tested."""

from unittest import mock

from stateline.kernels.cpp import CppKernels
from stateline.kernels.interface.basic import SplitKPartials
from stateline.kernels.interface.experts import SharedExpert, SharedMatrices, wait_for_shared


def add_to_the_residual(residual, x, weight):
    residual += CppKernels.linear(x, weight, None)
    return SplitKPartials(x.new_empty(0, *residual.shape))


def activated_linear(x, weight, activation, gated):
    y = CppKernels.linear(x, weight, None)
    y, factor = y.chunk(2, dim=1) if gated else (y, None)
    return CppKernels.activate(y, activation, factor) if activation else y


def norm_gemv(x, norm, weight, activation, gated, upcoming=None):
    return activated_linear(CppKernels.add_norm(x, 1.0, None, norm), weight, activation, gated)


def shared_expert(x, matrices, weights):
    hidden = activated_linear(x, matrices.up, weights.activation, weights.gated)
    return SharedExpert(CppKernels.linear(hidden, matrices.down, None), matrices.gate)


def add_token_experts(residual, norm, layer):
    x, weights = CppKernels.add_norm(residual, 1.0, None, norm), layer.weights
    shared = layer.shared and shared_expert(x, layer.shared, weights)
    logits = CppKernels.logits(x, layer.router)
    residual += CppKernels.run_experts(x, logits, layer.routing, weights, shared)


def add_experts_and_norm(x, logits, routing, weights, shared, then):
    if isinstance(shared, SharedMatrices):
        shared = shared_expert(x, shared, weights)
    mixed = CppKernels.run_experts(x, logits, routing, weights, wait_for_shared(shared))
    return CppKernels.add_norm(mixed, 1.0, *then)


def fuse(monkeypatch):
    """Return a record of the calls to `norm_gemv`."""
    monkeypatch.setattr(CppKernels, "linear_add", staticmethod(add_to_the_residual))
    monkeypatch.setattr(CppKernels, "norm_gemv", mock.Mock(wraps=norm_gemv))
    monkeypatch.setattr(CppKernels, "add_token_experts", mock.Mock(wraps=add_token_experts))
    monkeypatch.setattr(CppKernels, "add_experts_and_norm", mock.Mock(wraps=add_experts_and_norm))
    monkeypatch.setattr(CppKernels, "takes_shared_matrices", lambda _, x, *rest: len(x) <= 8)
    return CppKernels.norm_gemv
