"""Tells built-in layers from those that a plug-in has written or changed."""

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


def is_out_of_tree(layer: nn.Module) -> bool:
    """Whether a plug-in defines the layer's class, which may subclass or wrap one of ours."""
    return not type(layer).__module__.startswith(("stateline.", "torch."))


def is_builtin(*layers: nn.Module) -> bool:
    """Whether each layer is built-in and unchanged: it has no hook, and its class's `forward`.

    Only then may anything bypass a call to it, or change what it takes or returns.
    """
    if _global_forward_hooks or _global_forward_pre_hooks:
        return False
    for layer in layers:
        hooked = layer._forward_hooks or layer._forward_pre_hooks
        if hooked or "forward" in vars(layer) or is_out_of_tree(layer):
            return False
    return True
