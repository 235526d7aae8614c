"""What a model's file builds, and what the engine knows about a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from stateline.cache.specs import MemorySpec
from stateline.layers.decoder import Decoder
from stateline.layers.draft_head import DraftHead
from stateline.layers.encoder import Encoder
from stateline.layers.matrix import matrices_of
from stateline.layers.weight import Weight, weights_of
from stateline.quantization.quant_config import QuantConfig
from stateline.quantization.quant_method import QuantMethod
from stateline.quantization.stored import StoredTensor

HEAD = "lm_head.weight"
DRAFT_HEAD = "mtp."  # begins the declared name of each of its tensors


class ImageOptions(NamedTuple):
    """What decides a vision tower, besides the model's config."""

    # Returns preprocessor_config.json, or None. Only a model that needs the file reads it.
    read_settings: Callable[[], Mapping[str, Any] | None] = lambda: None
    areas: Mapping[str, int] = {}  # the user's limits on an image's pixels
    text_only_because: str | None = None  # if set, no tower is built


class Vision(NamedTuple):
    """A model's vision tower, which is built only if the engine is to take images."""

    # It also takes the longest sequence's length. It returns None if it needs the missing settings.
    build_tower: Callable[[ImageOptions, int | None], Encoder | None]
    prefixes: tuple[str, ...]  # of its tensors' declared names


@dataclass(frozen=True)
class Blueprint:
    """A model's layers, with nothing allocated, and the ways in which checkpoints name them."""

    decoder: Decoder
    max_length: int | None = None  # None: the model has no notion of position
    # Other names in use, as {stored prefix: declared prefix}, applied in order.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # Glob patterns of stored tensors to skip. Old checkpoints hold RoPE's frequencies.
    ignored: tuple[str, ...] = ("*.rotary_emb.inv_freq",)
    # Experts that are declared one by one, but may be stored as [expert, output, input]:
    # {that tensor's suffix: the suffixes of each expert's parts, with {} for its number}.
    stacked: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The recurrent state's dtype where the config states none. None leaves it to the engine.
    state_dtype: torch.dtype | None = None
    # Builds the draft head, if the config has one. It is called only if speculation asks for it.
    build_draft_head: Callable[[], DraftHead] | None = None
    vision: Vision | None = None
    # The class that prepares prompts for the encoder, as "module:class". The frontend imports it.
    preprocessor: str | None = None

    def ignores(self, stored_name: str) -> bool:
        return any(fnmatchcase(stored_name, pattern) for pattern in self.ignored)

    def declared_name(self, stored_name: str) -> str:
        name = stored_name
        for stored_prefix, declared_prefix in self.renamed.items():
            if name.startswith(stored_prefix):
                name = declared_prefix + name.removeprefix(stored_prefix)
        if name == HEAD:  # A tied head is declared as the embedding, and stored as either or both.
            (name,) = self.decoder.head.segments
        return name


@dataclass(frozen=True, kw_only=True)
class Model(Blueprint):
    """One rank's part of a blueprint, with the settings that all configs spell alike."""

    architecture: str
    dtype: torch.dtype | None  # None: the config states none
    quant_config: QuantConfig | None = None  # None: the checkpoint is not quantized
    # A quantized checkpoint's tensors, from when they decide the formats until they are loaded.
    opened: list[StoredTensor] = field(default_factory=list)
    uses_draft_head: bool = False  # on this stage or another
    text_only_because: str | None = None  # why its vision tower isn't built
    # Under pipeline parallelism, the weights that only other stages hold.
    elsewhere: Sequence[Weight] = ()
    # Under pipeline parallelism, a sequence's memory on each stage, this one included.
    stage_memory: Sequence[Sequence[MemorySpec]] = ()

    def ignores(self, stored_name: str) -> bool:
        if self.is_of_tower(stored_name):
            return self.decoder.encoder is None
        needed = self.uses_draft_head and self.is_of_draft_head(stored_name)
        return not needed and super().ignores(stored_name)

    def is_of_draft_head(self, stored_name: str) -> bool:
        return self.declared_name(stored_name).startswith(DRAFT_HEAD)

    def is_of_tower(self, stored_name: str) -> bool:
        vision = self.vision
        return vision is not None and self.declared_name(stored_name).startswith(vision.prefixes)

    @cached_property
    def joinable(self) -> dict[str, Weight]:
        """The weights whose segments may be stored as one tensor, by that tensor's name."""
        weights = (*weights_of(self.decoder), *self.elsewhere)
        return {weight.joined_name: weight for weight in weights if weight.joined_name}

    @cached_property
    def padded_vectors(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the vectors that are declared with extra dimensions of size 1, by name."""
        weights = (*weights_of(self.decoder), *self.elsewhere)
        shapes = ((name, it.stored_shape(name)) for it in weights for name in it.segments)
        return {name: of for name, of in shapes if len(of) > 1 and prod(of) == max(of)}

    def is_trained(self, weight: Weight) -> bool:
        """Whether a trainer is expected to send it. transformers' models have no draft head."""
        return not (weight.is_buffer or next(iter(weight.segments)).startswith(DRAFT_HEAD))

    def memory_by_stage(self) -> list[list[MemorySpec]]:
        return [list(specs) for specs in self.stage_memory] or [self.decoder.memory_specs()]

    def set_methods(self, method_for: Callable[[Collection[str]], QuantMethod]) -> None:
        """Choose each layer's format, given all the names that checkpoints have for it."""
        for matrix in matrices_of(self.decoder):
            matrix.set_methods({name: method_for(self._aliases(name)) for name in matrix.segments})

    def _aliases(self, declared: str) -> set[str]:
        others = (
            stored + declared.removeprefix(prefix)
            for stored, prefix in self.renamed.items()
            if declared.startswith(prefix)
        )
        return {name.removesuffix(".weight") for name in (declared, *others)}
