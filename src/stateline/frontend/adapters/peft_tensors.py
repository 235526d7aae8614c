"""Pairs the tensors of a PEFT adapter with the model's projections, and names any mismatch."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import accumulate

import numpy as np

from stateline.errors import InvalidArgumentError
from stateline.frontend.adapters.peft_config import PeftConfig
from stateline.protocol.adapters import Factors, LoRATargets

# PEFT wraps a module once for each of its parameters that it adapts, and the first lies deepest.
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)"
    r"\.lora_(?P<factor>[AB])(?:\.default)?\.weight"
)
_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj", "weight")  # in transformers' order
_STACKS_UPRIGHT_SINCE = (0, 20)  # PEFT once took every stack for [expert, input, output]


def match_factors(
    tensors: dict[str, np.ndarray], config: PeftConfig, targets: LoRATargets
) -> dict[str, Factors]:
    """Return the adapter's factors, by the declared names of their projections."""
    pairs: dict[tuple[str, int], dict[str, np.ndarray]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        if not (match := _TENSOR.fullmatch(name)) or tensor.ndim != 2:
            raise InvalidArgumentError(
                f"{name[:200]} is not a projection's lora_A or lora_B. Embeddings, the head, "
                "convolutions, biases and whole weights can't be changed by an adapter."
            )
        pairs[match["module"], match["wrappers"].count(".")][match["factor"]] = tensor
    if not pairs:
        raise InvalidArgumentError("It has no tensors. Save it again.")

    matcher, factors = _Matcher(config, targets), {}
    for (module, depth), pair in pairs.items():
        if len(pair) < 2:
            raise InvalidArgumentError(f"{module} has a lora_{min(pair)}, but not its partner.")
        for declared, own in matcher.match(module, depth, pair["A"], pair["B"]):
            if declared in factors:
                raise InvalidArgumentError(f"{module} adapts {declared} a second time.")
            factors[declared] = own
    return factors


class _Matcher:
    def __init__(self, config: PeftConfig, targets: LoRATargets) -> None:
        self.config, self.targets = config, targets

    def match(
        self, module: str, depth: int, a: np.ndarray, b: np.ndarray
    ) -> Iterator[tuple[str, Factors]]:
        """Yield what one of PEFT's layers adds to each projection: one, or a stack's many."""
        own = [f"{module}.{parameter}" for parameter in _PARAMETERS]
        wrapped = [name for name in own if self.config.wraps(name) and self._declared(name)]
        parameter = wrapped[-1 - depth] if depth < len(wrapped) else f"{module}.weight"
        declared, key = self._declared(parameter), parameter if wrapped else module
        if not declared:
            if any(fnmatchcase(parameter, pattern) for pattern in self.targets.ignored):
                return  # as the model's own weight is, such as a tower's that isn't loaded
            raise self._for_another_model(f"The model has no projection {module[:200]}.")

        stack = self.targets.stacks.get(declared)
        names = [name for expert in stack or [[declared]] for name in expert]
        shape = self.targets.projections[names[0]].shape
        if stack:
            shape = len(stack), len(stack[0]) * shape[0], shape[1]
        rank, scale = self.config.rank(key), self.config.scale(key)
        a, b = self._shaped(key, a, b, shape, rank)
        for name in names:
            self._check_room(key, name, rank)
        if not stack:
            yield declared, Factors(a, b, scale)
        for expert, parts in enumerate(stack or ()):
            for name, rows in zip(parts, np.split(b[expert], len(parts)), strict=True):
                yield name, Factors(a[expert], rows, scale)

    def _declared(self, name: str) -> str | None:
        """The name as it is comes first, since each use of a shared block keeps its own."""
        targets = self.targets
        spellings = accumulate(targets.renamed.items(), _with_prefix_replaced, initial=name)
        known = (it for it in spellings if it in targets.projections or it in targets.stacks)
        return next(known, None)

    def _shaped(
        self, key: str, a: np.ndarray, b: np.ndarray, shape: tuple[int, ...], rank: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Check the factors' shapes, and give a stack's a dimension for its experts."""
        *stack, outputs, inputs = shape
        joined = rank * (stack[0] if stack else 1)
        is_upright = (a.shape, b.shape) == ((joined, inputs), (outputs, joined))
        is_transposed = bool(stack) and (a.shape, b.shape) == ((joined, outputs), (inputs, joined))
        if not (is_upright or is_transposed):
            raise self._for_another_model(
                f"{key} has factors of {list(a.shape)} and {list(b.shape)}, but with a rank of "
                f"{rank} they must be {[joined, inputs]} and {[outputs, joined]}."
            )
        if not stack:
            return a, b
        if is_upright and is_transposed and self.config.version < _STACKS_UPRIGHT_SINCE:
            raise InvalidArgumentError(
                f"{key} is a stack of square matrices, which PEFT's older releases may have saved "
                "transposed. Merge the adapter with the release that trained it."
            )
        a, b = a.reshape(*stack, rank, -1), b.reshape(-1, rank, *stack).transpose(2, 0, 1)
        return (a, b) if is_upright else (b.mT, a.mT)

    def _check_room(self, key: str, declared: str, rank: int) -> None:
        _, most, is_expert = self.targets.projections[declared]
        if not most:
            raise InvalidArgumentError(f"It adapts {key}, which lora_target_modules leaves out.")
        if rank > most:
            also = ", and max_expert_lora_rank if that is set" if is_expert else ""
            raise InvalidArgumentError(
                f"{key} has a rank of {rank}, and the limit is {most}. Raise max_lora_rank{also}."
            )

    def _for_another_model(self, problem: str) -> InvalidArgumentError:
        base = f", such as {str(name)[:200]}" if (name := self.config.base_model) else ""
        return InvalidArgumentError(
            f"{problem} Either the adapter is for another model{base}, or it adapts an embedding "
            "or the head, which isn't supported."
        )


def _with_prefix_replaced(name: str, prefixes: tuple[str, str]) -> str:
    old, new = prefixes
    return new + name.removeprefix(old) if name.startswith(old) else name
