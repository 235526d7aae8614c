"""Estimates what the engine's profile run measures: the memory beside the weights and the arena."""

import torch
from torch import nn

from stateline.layers.decoder import Decoder
from stateline.layers.experts import Experts
from stateline.layers.linear import Linear
from stateline.worker.sampling.sampler import ROWS_AT_ONCE
from stateline.worker.startup.sizing import Limits

# Loaded kernels, cuBLAS's workspaces and the allocator's rounding. Fitted to Bamba-9B on an H100.
_LIBRARIES = 512 * 2**20
_LOGIT_COPIES = 6  # alive at once, with log-probabilities and penalties


def working_bytes(decoder: Decoder, limits: Limits, dtype: torch.dtype) -> int:
    # The allocator keeps what one kind of block has used, and another kind seldom fits in it.
    kinds = sorted({_token_bytes(block, dtype) for block in decoder.blocks})
    forward = limits.most_tokens * sum(kinds[-2:])
    if decoder.encoder and limits.max_encoder_inputs:
        linears = [layer for layer in decoder.encoder.modules() if isinstance(layer, Linear)]
        widest = max((_token_bytes(layer, dtype) for layer in linears), default=0)
        forward = max(forward, limits.encoder_length * 4 * widest)

    logit_row = decoder.vocab_size * torch.float32.itemsize
    sampling = _LOGIT_COPIES * min(limits.max_num_seqs, ROWS_AT_ONCE) * logit_row
    penalty_counts = limits.max_num_seqs * logit_row
    return _LIBRARIES + max(forward, sampling) + penalty_counts


def _token_bytes(block: nn.Module, dtype: torch.dtype) -> int:
    """Count the inputs and outputs of a block's GEMMs, which are most of what it allocates."""
    total = 0
    for layer in block.modules():
        if isinstance(layer, Linear):
            outputs, inputs = layer.weight.shape
            total += (outputs + inputs) * dtype.itemsize
            total += inputs * layer.weight.method.input_scratch_bytes
        elif isinstance(layer, Experts):
            inner, config = layer.down.shape[-1], layer.config
            total += (
                config.routing.chosen * (inner + config.width) + config.width
            ) * dtype.itemsize
    return total
