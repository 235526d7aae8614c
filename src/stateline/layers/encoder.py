"""What a model with cross-attention supplies, for the engine to fill that memory."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn

from stateline.cache.specs import CrossSpec
from stateline.kernels import Context, Step
from stateline.protocol.worker_messages import EncoderInput


class Encoder(nn.Module, ABC):
    """Runs once for each of a request's inputs, such as an image, when the request is admitted."""

    max_inputs: int  # in one request, unless the user sets another limit

    @abstractmethod
    def largest_input(self) -> EncoderInput:
        """A made-up input that takes as much memory as any can."""

    @abstractmethod
    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        """[length, width], from an `EncoderInput`'s arrays, which are now on the device."""


class CrossAttention(nn.Module, ABC):
    """A layer that reads the encoder's output, as keys and values written once into the arena."""

    def __init__(self, kv_heads: int, head_size: int) -> None:
        super().__init__()
        self.declare_memory(kv_heads, head_size)

    def declare_memory(self, kv_heads: int, head_size: int) -> None:
        self.kv = CrossSpec(kv_heads, head_size)
        self.memory = (self.kv,)

    @abstractmethod
    def keys_and_values(self, encoded: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Each is [len(encoded), KV head, channel]."""

    def attend(self, query: Tensor, scale: float, step: Step) -> Tensor:
        """[token, head, channel], like `query`. A token that sees no input gets zeros."""
        return step.kernels.attention.cross(query, step.arena.cross[self.kv], scale, step)
