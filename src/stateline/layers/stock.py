"""Tells our own layers from those that a plug-in has changed, which get no shortcuts."""

from torch import nn


def is_stock(module: nn.Module, *classes: type) -> bool:
    """Whether its output is that of one of these very classes' `forward`."""
    return type(module) in classes and not module._forward_hooks and "forward" not in vars(module)
