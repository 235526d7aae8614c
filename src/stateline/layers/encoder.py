"""The interfaces of an encoder and of cross-attention, through which the engine fills that KV."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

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

    @abstractmethod
    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        """Encode an `EncoderInput`'s arrays, now on the device, as [length, width]."""


class CrossAttention(nn.Module, ABC):
    """A layer that reads the encoder's output, as keys and values written once into the arena."""

    def __init__(self, kv_heads: int, head_size: int, name: str = "") -> None:
        super().__init__()
        self.kv_scales = KVScales(name)
        self.declare_memory(kv_heads, head_size)

    def declare_memory(self, kv_heads: int, head_size: int) -> None:
        self.kv = CrossSpec(kv_heads, head_size)
        self.memory = (self.kv,)

    @abstractmethod
    def keys_and_values(self, encoded: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Project the encoder's output. Each result is [len(encoded), KV head, channel]."""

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
        self.largest = encoder.largest_input()
        self.pp_group = pp_group
        self.like = like

    def largest_input(self) -> EncoderInput:
        return self.largest

    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        if self.encoder:
            encoded = self.encoder(data, length, context)
        else:
            encoded = self.like.data.new_empty(length, self.like.shape[1])
            self.pp_group.recv([encoded], self.pp_group.rank - 1)
        if not self.pp_group.is_last:
            self.pp_group.send([encoded], self.pp_group.rank + 1)
        return encoded
