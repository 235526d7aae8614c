"""A LoRA adapter as plain data, and what a model tells the frontend so that it can check one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Factors(NamedTuple):
    """An adapter adds `scale` * b @ a to a matrix. A uint16 holds the bits of a bfloat16."""

    a: np.ndarray  # [rank, input], after the experts' dimension if the matrix has one
    b: np.ndarray  # [output, rank], likewise
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter that has been checked against the model. Only its content identifies it."""

    digest: bytes
    factors: dict[str, Factors]  # by the declared name of the matrix that they add to


class Projection(NamedTuple):
    """A stored matrix that adapters may add to."""

    shape: tuple[int, ...]
    max_rank: int  # 0 if `lora_target_modules` leaves it out
    is_expert: bool


@dataclass(frozen=True)
class LoRATargets:
    """The whole model's projections, and the other names that an adapter may have for them."""

    projections: dict[str, Projection]
    # Each stack of experts, as transformers names it: for every expert, its matrices, gate first.
    stacks: dict[str, list[list[str]]]
    renamed: dict[str, str]  # as the blueprint's
    ignored: list[str]  # patterns for what isn't loaded, such as a draft head
