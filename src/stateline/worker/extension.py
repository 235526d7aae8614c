"""A user's `worker_extension_cls`, and the methods that `collective_rpc` may name."""

from collections.abc import Callable
from inspect import signature
from pkgutil import resolve_name
from typing import Any

from stateline.errors import InvalidArgumentError


def import_extension(qualified_name: str) -> type:
    try:
        extension = resolve_name(qualified_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidArgumentError(
            f"worker_extension_cls={qualified_name!r} can't be imported: {error}. Name it as "
            "package.module.Class, in a module that every worker can import."
        ) from error
    if not isinstance(extension, type):
        raise InvalidArgumentError(f"worker_extension_cls={qualified_name!r} isn't a class.")
    return extension


def extend(worker: object, extension: type) -> None:
    """Give the worker the extension's methods, which then see it as `self`."""
    own = {name for name in dir(worker) if not name.startswith("__")}
    if clashes := sorted(own.intersection(dir(extension))):
        raise InvalidArgumentError(
            f"The worker already has {clashes[0]!r}. Rename it in {extension.__name__}."
        )
    worker.__class__ = type("ExtendedWorker", (type(worker), extension), {})


def public_methods(extension: type | None) -> list[str]:
    names = dir(extension) if extension else []
    return [name for name in names if name[0] != "_" and callable(getattr(extension, name))]


def check_signature(method: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        signature(method).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidArgumentError(f"{method.__name__} can't be called so: {error}.") from None
