"""Takes work that checks nothing out of Triton's interpreter, where it is half of the time."""

from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

_launch, _call = InterpretedFunction.run, InterpretedFunction.__call__
_patched_modules = set()


def speed_up():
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
