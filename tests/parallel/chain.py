"""A pipeline's stages, run one after another inside an engine of one rank."""

from collections import deque
from dataclasses import dataclass, field

from torch import nn

from stateline.cache.layout import lay_out_stages
from stateline.distributed import Group, Ranks
from stateline.kernels import Arena
from stateline.loading.files import ModelFiles
from stateline.models import build_model
from stateline.worker.placement import place_weights
from stateline.worker.runner import Runner
from tests.engine.parity import engine_of, make_llm


@dataclass(frozen=True)
class Neighbours(Group):
    messages: deque = field(default_factory=deque)

    def send(self, tensors, rank):
        self.messages.append((self.rank, rank, [x.clone() for x in tensors]))

    def recv(self, tensors, rank):
        sender, receiver, sent = self.messages.popleft()
        assert (sender, receiver) == (rank, self.rank)
        for x, given in zip(tensors, sent, strict=True):
            assert (x.shape, x.dtype) == (given.shape, given.dtype)
            x.copy_(given)


class Chain(nn.Module):
    """Looks like a whole decoder, and does what `Decoder`'s docstring asks of each stage."""

    def __init__(self, stages):
        super().__init__()
        self.stages, last = nn.ModuleList(stages), stages[-1]
        self.stage, self.head = Group(), last.head
        self.vocab_size, self.logits = last.vocab_size, last.logits
        self.encoder = self.encode if last.encoder else None

    def encode(self, *arguments):
        return [decoder.encoder(*arguments) for decoder in self.stages][-1]

    def forward(self, step):
        for decoder in self.stages:
            stage, step.embedded, step.rope_angles = decoder.stage, None, None
            if stage.is_first:
                carry = decoder.begin(step)
            else:
                stage.recv(carry := decoder.empty_carry(len(step.token_ids)), stage.rank - 1)
            carry = decoder.advance(carry, step)
            if not stage.is_last:
                stage.send(carry, stage.rank + 1)
        return decoder.finish(carry, step)


def chained_llm(folder, count, **arguments):
    """Each stage has its own weights and its own arena, but all use the engine's page tables."""
    llm = make_llm(folder, enable_prefix_caching=False, **arguments)
    worker, files, messages = engine_of(llm).worker, ModelFiles.open(str(folder)), deque()
    device, dtypes, arena = worker.device, worker.dtypes, worker.runner.forward.arena
    itemsizes = {precision: dtype.itemsize for precision, dtype in dtypes.items()}
    stages = []
    for rank in range(count):
        ranks = Ranks(pipeline=Neighbours(rank, count, messages=messages))
        model = build_model(files.config, {}, ranks)
        place_weights(model, files, worker.config, device, dtypes["model"], worker.kernels)
        layout = lay_out_stages(model.memory_by_stage(), itemsizes)[rank]
        own = Arena(layout, worker.pages, 1, 1, dtypes, device)
        own.bytes.fill_(0xFF)
        for kind in ("kv", "cross", "tiles"):
            getattr(arena, kind).update(getattr(own, kind))
        stages.append(model.decoder)
    worker.runner = Runner(Chain(stages), worker.kernels, arena)
    return llm
