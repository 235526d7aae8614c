"""`stateline plan` on quantized checkpoints."""

import os
from pathlib import Path

import pytest
import torch

from stateline.layers.weight import weights_of
from stateline.loading.files import ModelFiles
from stateline.models import build_model
from tests.quantization.checkpoints import held_bytes
from tests.quantization.packing import Integers

PUBLISHED = [
    "nemotron-3-nano-nvfp4",
    "nemotron-3-super-fp8",
    "nemotron-3.5-lightning-nvfp4",
    "nemotron-h-47b-fp8",
    "qwen3-next-80b-fp8",
    "qwen3.5-122b-nvfp4",
    "qwen3.6-27b-nvfp4",
    "qwen3.6-35b-a3b-nvfp4",
]


@pytest.mark.slow
@pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_holds_what_is_planned(plan, name):
    """The tensors are allocated as the loader does it, but on torch's meta device."""
    folder = Path(os.environ["STATELINE_SHARED"], "quantized", name)
    model = build_model(ModelFiles.open(str(folder)).config, {})
    in_16_bits = sum(2 * torch.Size(weight.shape).numel() for weight in weights_of(model.decoder))
    for weight in weights_of(model.decoder):
        weight.allocate(torch.device("meta"), torch.bfloat16)
    planned = plan(folder, 200)["weights_gib_per_gpu"] * 2**30
    assert held_bytes(model) == pytest.approx(planned, rel=1e-6)
    least, most = (0.5, 0.53) if name.endswith("fp8") else (9 / 32, 0.4)
    assert least < planned / in_16_bits < most


def test_four_bits_and_their_scratch(plan, folder_of):
    plain = plan(folder_of("minitron-4b"))
    packed = plan(folder_of("minitron-4b", quantization_config=Integers(group=128).gptq_config()))
    tables = 2 * 256000 * 3072 * 2 / 2**30  # the embedding and the head stay in 16 bits
    layers = (plain["weights_gib_per_gpu"] - tables) * (4 + 16 / 128) / 16
    assert packed["weights_gib_per_gpu"] == pytest.approx(tables + layers, rel=0.002)
    dequantized = 9216 * 3072 * 2 / 2**30
    assert packed["working_gib_per_gpu"] - plain["working_gib_per_gpu"] == pytest.approx(
        dequantized
    )


@pytest.mark.slow
def test_no_split_is_offered_that_would_cut_a_group(plan, folder_of):
    config = Integers().gptq_config()
    folder = folder_of("nemotron-3-8b", quantization_config=config, intermediate_size=32 * 1023)
    offered = plan(folder, 3, max_num_batched_tokens=64, max_num_seqs=4)["alternatives"]
    splits = [each["arguments"] for each in offered]
    assert max(each.get("tensor_parallel_size", 1) for each in splits) == 2
    assert max(each.get("pipeline_parallel_size", 1) for each in splits) > 1
