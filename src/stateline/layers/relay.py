from collections.abc import Mapping

from torch import Tensor

from stateline.distributed import Group
from stateline.kernels import Context
from stateline.layers.encoder import Encoder
from stateline.layers.weight import Weight
from stateline.protocol.worker_messages import EncoderInput


class EncoderRelay(Encoder):
    """An encoder in a pipeline: the first stage runs it, and each passes its output to the next.

    The output has the width, dtype and device of `like`'s rows.
    """

    def __init__(self, encoder: Encoder, stage: Group, like: Weight) -> None:
        super().__init__()
        self.encoder = encoder if stage.is_first else None
        self.max_inputs = encoder.max_inputs
        self.largest = encoder.largest_input()
        self.stage = stage
        self.like = like

    def largest_input(self) -> EncoderInput:
        return self.largest

    def forward(self, data: Mapping[str, Tensor], length: int, context: Context) -> Tensor:
        if self.encoder:
            encoded = self.encoder(data, length, context)
        else:
            encoded = self.like.data.new_empty(length, self.like.shape[1])
            self.stage.recv([encoded], self.stage.rank - 1)
        if not self.stage.is_last:
            self.stage.send([encoded], self.stage.rank + 1)
        return encoded
