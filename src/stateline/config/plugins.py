"""The registry of out-of-tree models. Each is imported only when it is loaded."""

import re
from importlib.metadata import entry_points

from stateline.errors import InvalidArgumentError, ModelLoadError

ENTRY_POINT_GROUP = "stateline.models"

# {architecture: "module:function"}. It holds only strings, so another process can be sent a copy.
registered: dict[str, str] = {}


def register_model(architecture: str, builder: str) -> None:
    """Build the models whose config.json lists `architecture` with `builder`, a "module:function".

    The function takes a `stateline.authoring.Config` and returns a `Blueprint`. It replaces any
    earlier builder of that architecture, a built-in one included.
    """
    if not isinstance(architecture, str) or not architecture:
        raise InvalidArgumentError(
            f"architecture is {architecture!r}, but must be a name as in config.json's "
            "`architectures`, such as 'GemmaForCausalLM'."
        )
    if not isinstance(builder, str) or not re.fullmatch(r"[\w.]+:[\w.]+", builder):
        raise InvalidArgumentError(
            f"builder is {builder!r}, but must be a string that names a function to import, "
            "such as 'my_package.my_model:build'."
        )
    registered[architecture] = builder


def installed_architectures() -> set[str]:
    return entry_points(group=ENTRY_POINT_GROUP).names


def installed_builder(architecture: str) -> str | None:
    """The builder that an installed package offers as an entry point, if one does."""
    builders = {point.value for point in entry_points(group=ENTRY_POINT_GROUP, name=architecture)}
    if len(builders) > 1:
        raise ModelLoadError(
            f"Several installed packages build {architecture}: {', '.join(sorted(builders))}. "
            "Uninstall all but one, or choose one with stateline.register_model."
        )
    return builders.pop() if builders else None
