"""The forward pass that every model shares: an embedding, residual blocks and the LM head."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import cast

import torch
from torch import Tensor, nn

from stateline.cache.specs import MemorySpec
from stateline.distributed import Group
from stateline.errors import InvalidArgumentError, ModelLoadError
from stateline.kernels import Context, Step
from stateline.layers.builtin import is_out_of_tree
from stateline.layers.draft_head import DraftHead
from stateline.layers.encoder import Encoder, EncoderRelay, ImageFeatures, InlineEncoder
from stateline.layers.matrix import HeadMatrix
from stateline.layers.norm import RMSNorm
from stateline.layers.optimizations import fused_form, should_prune
from stateline.layers.rope import Rope, RopeAngles
from stateline.layers.vocab_parallel import VocabParallelEmbedding
from stateline.layers.weight import Weight, weights_of

# What passes from block to block, each [token, width]: the last block's output, the residual
# stream, and the embeddings if a block reads them.
IntermediateTensors = Sequence[Tensor]


def memory_of(module: nn.Module) -> list[MemorySpec]:
    """List what one sequence keeps in the arena. Each layer declares its part as `memory`."""
    return [spec for layer in module.modules() for spec in getattr(layer, "memory", ())]


class Decoder(nn.Module):
    """Runs a step's tokens through the model, to their final hidden states and then logits.

    A tied model passes one weight as both `embedding` and `head`. A block is any module that is
    called as `(x, residual, step)`. It may change `residual` in place.

    Under pipeline parallelism, a decoder has only the blocks of its stage, and can't be called.
    Every stage builds its own `Step` from the same scheduler output, and then does:

        tensors = decoder.begin(step)                  # the first stage
        tensors = decoder.empty_intermediates(tokens)  # the others, which `pp_group.recv` into them
        tensors = decoder.advance(tensors, step)
        stage.send(tensors, stage.rank + 1)            # all but the last stage
        hidden = decoder.finish(tensors, step)         # the last, the only one with `logits`

    None of the decoder's methods talks to another stage, so a graph can hold them. Its `encoder`
    does: every stage must call that for each input, in the same order. A stage keeps the ends
    that it doesn't use as weights with no rows, so `embedding.data` has its size and dtype on all.
    """

    def __init__(
        self,
        embedding: Weight,
        blocks: Sequence[nn.Module],
        final_norm: RMSNorm,
        head: Weight,
        rope: Rope | None = None,
        float32_residual: bool = False,
        *,
        logit_scale: float = 1.0,
        logit_bias: Weight | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = final_norm
        self.head = head
        self.rope_angles = RopeAngles(rope) if rope else None
        self.residual_dtype = torch.float32 if float32_residual else None
        self.vocab_size = head.whole_shape[0]
        self.logit_scale = logit_scale
        self.logit_bias = logit_bias
        self.encoder = encoder
        self.embed_tokens, self.lm_head = (
            VocabParallelEmbedding(embedding),
            VocabParallelEmbedding(head),
        )
        self.draft_head: DraftHead | None = None  # only if speculation uses it
        self.inlines_images = False
        self.image_features: ImageFeatures | None = None  # only on the stages that embed tokens
        self.pp_group = Group()
        self.passes_embedded = True

    def memory_specs(self) -> list[MemorySpec]:
        return memory_of(self)

    def make_batch_invariant(self) -> None:
        """Prepare for the kernels of `kernels/invariant/`, before any sharding.

        A layer that keeps other memory for them declares it in a method of this name. An
        out-of-tree layer must have that method, as its word that its own code is invariant.
        """
        for layer in self.modules():
            if is_out_of_tree(layer) and "make_batch_invariant" not in vars(type(layer)):
                raise InvalidArgumentError(
                    f"batch_invariant can't hold with the plug-in's {type(layer).__name__}, which "
                    "has no make_batch_invariant method to say that it does. Leave it out."
                )
            if layer is not self and hasattr(layer, "make_batch_invariant"):
                cast(Callable[[], None], layer.make_batch_invariant)()

    def set_encoder(self, encoder: Encoder) -> None:
        """Add an encoder that is built apart from the decoder, such as an optional vision tower."""
        self.encoder = encoder
        if isinstance(encoder, InlineEncoder):
            assert self.rope_angles
            self.rope_angles.set_axes(encoder.rope_axes)
            self.inlines_images = True
            self.image_features = ImageFeatures(self.embedding.shape[1])

    def keep_stage(self, pp_group: Group, blocks: slice, passes_embedded: bool) -> None:
        """Keep only the `blocks` of one pipeline stage."""
        self.pp_group, self.passes_embedded = pp_group, passes_embedded
        self.blocks = self.blocks[blocks]
        if not pp_group.is_last:
            self.draft_head = None
        if not (pp_group.is_first or self.draft_head):
            self.image_features = None
        if self.encoder:
            self.encoder = EncoderRelay(self.encoder, pp_group, like=self.embedding)

    def untie_head(self, name: str) -> None:
        """Give a tied model a head of its own, stored as `name`, and sharded as the embedding."""
        embedding = self.embedding
        rows, width = embedding.whole_shape
        self.head = self.lm_head.table = HeadMatrix({name: rows}, width)
        self.head.keep(embedding.shard)
        if not self.pp_group.is_last:
            self.head.drop()
        if not (self.pp_group.is_first or self.draft_head or embedding in weights_of(self.blocks)):
            embedding.drop()

    def forward(self, step: Step) -> Tensor:
        assert self.pp_group.size == 1
        return self.finish(self.advance(self.begin(step), step), step)

    def begin(self, step: Step) -> IntermediateTensors:
        """Embed the step's tokens, and start the residual stream at zero."""
        x = self._embed(step)
        return x, torch.zeros_like(x, dtype=self.residual_dtype), *[x] * self.passes_embedded

    def empty_intermediates(self, tokens: int) -> IntermediateTensors:
        """Allocate what a later stage receives from the one before it."""
        like = self.embedding.data
        dtypes = [None, self.residual_dtype, *[None] * self.passes_embedded]
        return [like.new_empty(tokens, like.shape[1], dtype=dtype) for dtype in dtypes]

    def advance(self, tensors: IntermediateTensors, step: Step) -> IntermediateTensors:
        """Run this stage's blocks."""
        x, residual, *embedded = tensors
        step.embedded = embedded[0] if embedded else None
        self._set_rope_angles(step)
        blocks = list(self.blocks)
        if self._prunes_last_block():
            blocks.pop()  # `finish` runs it
        for block, following in zip_longest(blocks, blocks[1:]):
            if fused := fused_form(block, following, x, step):
                x = block(x, residual, step, fused=fused)
            else:
                x = block(x, residual, step)
        if not self.pp_group.is_last and (
            x.shape != residual.shape or x.dtype != self.embedding.data.dtype
        ):
            raise ModelLoadError(
                f"{type(self.blocks[-1]).__name__} ends a stage, but doesn't return [token, width] "
                "in the model's dtype, which the next one expects. Use no pipeline_parallel_size."
            )
        return x, residual, *embedded

    def finish(self, tensors: IntermediateTensors, step: Step) -> Tensor:
        """The final hidden states: a row for each of `step.logits_indices`, or for every token."""
        x, residual, *_ = tensors
        if step.logits_indices is not None:
            step = step.for_logits()
            x, residual = x[step.logits_indices], residual[step.logits_indices]
        if self._prunes_last_block():
            x = self.blocks[-1](x, residual, step)
        hidden = self.final_norm(x, residual, step)
        if self.draft_head:
            assert step.logits_indices is None
            if step.images:
                self._set_rope_angles(step, for_draft_head=True)
            self.draft_head.store_kv(self._embed(step), hidden, step)
        return hidden

    def draft(self, previous: Tensor | None, step: Step) -> Tensor:
        """The draft head's guess at the final hidden states of single-token spans."""
        assert self.draft_head
        self._set_rope_angles(step, for_draft_head=True)
        return self.draft_head(self._embed(step), previous, step)

    def logits(self, hidden: Tensor, context: Context) -> Tensor:
        """Apply the LM head to final hidden states. The result is float32."""
        logits = self.lm_head.logits(hidden, context)
        if self.logit_scale != 1:
            logits *= self.logit_scale
        return logits.add_(self.logit_bias.data) if self.logit_bias else logits

    def _embed(self, step: Step) -> Tensor:
        embedded = self.embed_tokens.embed(step.token_ids)
        if self.image_features:
            self.image_features.scatter(embedded, step)
        return embedded

    def _set_rope_angles(self, step: Step, for_draft_head: bool = False) -> None:
        """A draft head is trained at the previous token's position, and takes its offset."""
        positions = step.positions
        if images := step.images:
            offsets = images.previous_rope_offsets if for_draft_head else images.rope_offsets
            positions = positions[:, None] + offsets
        elif self.inlines_images:
            positions = positions + step.rope_offsets
        if self.rope_angles:
            step.rope_angles = self.rope_angles(positions)

    def _prunes_last_block(self) -> bool:
        return self.pp_group.is_last and bool(self.blocks) and should_prune(self.blocks[-1])
