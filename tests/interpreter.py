"""Changes to Triton's interpreter, for speed and for tests that compare bits."""

from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

_launch, _call = InterpretedFunction.run, InterpretedFunction.__call__
_patched_modules = set()


def speed_up():
    """Take out the work that checks nothing, which is half of the time."""
    # Each integer operation is repeated in 64 bits, for an assertion that only debug mode makes.
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
    InterpretedFunction.run, InterpretedFunction.__call__ = _launch_afresh, _call_patching_once


def _launch_afresh(kernel, *arguments, **options):
    _patched_modules.clear()
    return _launch(kernel, *arguments, **options)


def _call_patching_once(function, *arguments, **options):
    """Triton patches all of its language on each call from a kernel. Once a launch is enough."""
    if function.fn.__module__ in _patched_modules:
        return function.rewrite()(*arguments, **options)
    _patched_modules.add(function.fn.__module__)
    return _call(function, *arguments, **options)


def dot_in_order(left, right, addend, *_):
    """Sum every row alike, as a GPU does. NumPy's BLAS may round a row by its place."""
    total = addend.data.copy()
    left, right = left.data.astype(total.dtype), right.data.astype(total.dtype)
    for k in range(left.shape[-1]):
        total += left[..., :, k, None] * right[..., None, k, :]
    return TensorHandle(total, addend.dtype.scalar)
