"""The interfaces of an encoder, and of the layers that keep its output in the arena."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stateline.cache.specs import CrossSpec
from stateline.distributed import Group
from stateline.kernels import Context, Step
from stateline.layers.weight import KVScales, Weight
from stateline.protocol.worker_messages import EncoderInput


class Encoder(nn.Module, ABC):
    """Encodes one of a request's inputs, such as an image, when the request is admitted."""

    max_inputs: int  # in one request, unless the user sets another limit

    @abstractmethod
    def largest_input(self) -> EncoderInput:
        """A dummy input of the largest size, for the profile run."""

    def smaller_inputs(self) -> list[EncoderInput]:
        """Dummy inputs for the warm-up, at the other sizes that have kernels of their own."""
        return []

    @abstractmethod
    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        """Encode an `EncoderInput`'s arrays, now on the device, as [length, width]."""


class InlineEncoder(Encoder):
    """An encoder whose output replaces the embeddings of its input's tokens in the prompt.

    Those tokens have M-RoPE's three positions. `rope_axes` says which one each of the decoder's
    frequencies turns with: 0 for time, 1 for height and 2 for width.
    """

    def __init__(self, rope_axes: tuple[int, ...]) -> None:
        super().__init__()
        self.rope_axes = rope_axes


class EncoderReader(nn.Module, ABC):
    """A layer that reads the encoder's output, as keys and values written once into the arena."""

    def __init__(self, name: str = "") -> None:
        super().__init__()
        self.kv_scales = KVScales(name)

    def declare(self, kv: CrossSpec) -> None:
        self.kv, self.memory = kv, (kv,)

    @abstractmethod
    def keys_and_values(self, encoded: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Project the encoder's output. Each result is [len(encoded), KV head, channel]."""


class ImageFeatures(EncoderReader):
    """Keeps an inline encoder's output until the prefill chunks that hold its tokens.

    A token's two halves are stored as a key and a value. So they are ordinary cross-attention
    memory, which the prefix cache and the host tier already keep.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.declare(CrossSpec(1, width // 2, quantizable=False))

    def keys_and_values(self, encoded: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        first, second = encoded[:, None].chunk(2, dim=2)
        return first, second

    def scatter(self, embedded: Tensor, step: Step) -> None:
        """Write the features over the embeddings of the step's image tokens."""
        if step.images:
            halves = step.arena.cross[self.kv].gather(step.images.slots, embedded.dtype)
            embedded[step.images.indices] = torch.cat(halves, dim=2)[:, 0]


class CrossAttention(EncoderReader):
    """A layer that attends to the encoder's output."""

    def __init__(self, kv_heads: int, head_size: int, name: str = "") -> None:
        super().__init__(name)
        self.declare_memory(kv_heads, head_size)

    def declare_memory(self, kv_heads: int, head_size: int) -> None:
        self.declare(CrossSpec(kv_heads, head_size))

    def attend(self, query: Tensor, scale: float, step: Step) -> Tensor:
        """Attend from `query`, [token, head, channel]. A token that sees no input gets zeros."""
        return step.kernels.attention.cross(query, step.arena.cross[self.kv], scale, step)


class EncoderRelay(Encoder):
    """An encoder under pipeline parallelism: the first stage runs it, and each relays its output.

    The output has the width, dtype and device of `like`'s rows.
    """

    def __init__(self, encoder: Encoder, pp_group: Group, like: Weight) -> None:
        super().__init__()
        self.encoder = encoder if pp_group.is_first else None
        self.max_inputs = encoder.max_inputs
        self.largest, self.smaller = encoder.largest_input(), encoder.smaller_inputs()
        self.pp_group = pp_group
        self.like = like

    def largest_input(self) -> EncoderInput:
        return self.largest

    def smaller_inputs(self) -> list[EncoderInput]:
        return self.smaller

    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        if self.encoder:
            encoded = self.encoder(data, length, context)
        else:
            encoded = self.like.data.new_empty(length, self.like.shape[1])
            self.pp_group.recv([encoded], self.pp_group.rank - 1)
        if not self.pp_group.is_last:
            self.pp_group.send([encoded], self.pp_group.rank + 1)
        return encoded
