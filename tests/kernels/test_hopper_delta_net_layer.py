"""Hopper's Gated DeltaNet layer for one token: on the card, or else its source in emulation."""

import shutil
from functools import cache

import pytest
import torch

from stateline.kernels.cuda import delta_net_layer
from stateline.kernels.triton import delta_net_fused
from stateline.kernels.triton.common import is_hopper
from stateline.worker.input_batch import BatchShape
from tests.kernels.emulation import EmulatedKernel
from tests.kernels.harness import DEVICE, Drafted
from tests.kernels.test_delta_net import AROUND_A_FOLD, MANY_ROWS, QWEN, check_fused_layer

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ONE_HEAD, FOUR_HEADS = (1, 1, 1, 128, 128), (2, 2, 4, 128, 128)
pytestmark = [pytest.mark.slow] if DEVICE.type == "cpu" else []


@cache
def emulated(variant, device):
    return EmulatedKernel("delta_net_layer", variant.macros())


@pytest.fixture(autouse=True, params=[2**20, 0], ids=["registers", "shared"])
def hopper(request, monkeypatch):
    """Run each form of the kernel here, and fail if the portable one runs in its place."""
    monkeypatch.setattr(delta_net_layer, "_MOST_BLOCKS_IN_REGISTERS", request.param)
    if DEVICE.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(delta_net_fused, "_suits_hopper_kernel", lambda *_: True)
        monkeypatch.setattr(delta_net_layer, "_kernel", emulated)
    elif not is_hopper():
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(delta_net_fused, "_decode_layer", None)


def test_tokens_around_a_fold():
    check_fused_layer(FOUR_HEADS, FP16, FP32, [*AROUND_A_FOLD, *[(1, 1)] * 8])


def test_the_longest_past_that_drafts_leave():
    check_fused_layer(ONE_HEAD, FP16, FP32, [(15,), Drafted((9, 9)), (1,), (1,)])


def test_a_batch_that_is_padded_for_a_graph():
    check_fused_layer(ONE_HEAD, BF16, FP32, [(1, 1)] * 10, padded=BatchShape(4, 4))


@pytest.mark.gpu
def test_a_large_batch_at_a_published_shape():
    check_fused_layer(QWEN, BF16, FP32, MANY_ROWS)
