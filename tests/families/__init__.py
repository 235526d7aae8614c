"""Every architecture's entry in the model suite. Each module here lists its own, as FAMILIES."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from torch import Tensor

from tests.checkpoints import random_prompts
from tests.oracle import oracle_logprobs

# These have every kind of layer and of memory between them. Where a test multiplies architectures
# by options, the quick suite gives all the options only to these.
COVERING = ("bamba", "bart", "jamba", "mllama", "nemotron_h", "qwen3_next", "zamba2")


class Family(NamedTuple):
    kind: str
    write: Callable[[Path], Path]  # a tiny random checkpoint, into a folder
    # Given the folder, a prompt, and the decoder's tokens: the log-probabilities after each token.
    oracle: Callable[[Path, dict, list[int]], Tensor] = lambda folder, _, ids: oracle_logprobs(
        folder, ids
    )
    prompts: Callable[..., list[dict]] = random_prompts  # one of about each given length


@cache
def families() -> dict[str, Family]:
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return {
        family.kind: family for name in modules for family in importlib.import_module(name).FAMILIES
    }


def slow_unless(is_quick: bool) -> list[pytest.MarkDecorator]:
    return [] if is_quick else [pytest.mark.slow]
