"""Tells our own layers from those that a plug-in has changed, which get no shortcuts."""

from torch import nn

from stateline.layers.weight import Weight


def is_stock(module: nn.Module, *classes: type) -> bool:
    """Whether its output is that of one of these very classes' `forward`."""
    return type(module) in classes and not module._forward_hooks and "forward" not in vars(module)


def is_all_stock(module: nn.Module, *classes: type) -> bool:
    """Whether it and every layer within it are stock, and no hook sees their inputs either."""
    layers = (layer for layer in module.modules() if not isinstance(layer, Weight))
    return all(is_stock(layer, *classes) and not layer._forward_pre_hooks for layer in layers)
