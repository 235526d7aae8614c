"""Expert parallelism: each tensor-parallel rank holds whole experts."""

import pytest
import torch

from stateline import InvalidArgumentError
from stateline.layers.experts import Experts
from tests.draft_heads import mtp, with_draft_head
from tests.engine.parity import TRITON
from tests.engine.test_draft_head import check_random_head
from tests.families import dense, families
from tests.families.delta_net import write_qwen
from tests.internals import workers_of
from tests.parallel.comparison import BUDGET, PROMPTS, assert_same_as_whole
from tests.parallel.test_processes import check
from tests.quantization import packing
from tests.quantization.checkpoints import write_fp8
from tests.quantization.test_models import FORMATS as FP8_FORMATS
from tests.quantization.test_packed_models import write_uneven_experts

EP = BUDGET | {"enable_expert_parallel": True}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    sizes = {"shared_expert_intermediate_size": 128, "moe_intermediate_size": 64}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2}
    return write_qwen("qwen3_next", tmp_path_factory.mktemp("hybrid"), **sizes, **layers, **experts)


def experts_of(module):
    return [layer for layer in module.modules() if isinstance(layer, Experts)]


def assert_holds_whole_experts(llm, ranks=2):
    for worker in workers_of(llm):
        for layer in experts_of(worker.model.decoder):
            config, each = layer.config, layer.config.count // ranks
            assert layer.down.data_shape == (each, config.width, config.inner)
            assert len(layer.up.data) == len(layer.down.data) == each


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=() if kind == "granitemoehybrid" else slow) for kind in families()],
)
def test_every_architecture(checkpoint, split_llm, kind):
    """Without experts, the flag changes nothing."""
    llm = split_llm(checkpoint(kind), **EP)
    assert_holds_whole_experts(llm)
    assert_same_as_whole(llm, checkpoint(kind), families()[kind].prompts(1, 21))


@slow
def test_latent_experts(tmp_path, split_llm):
    folder = dense.write("nemotron_h", tmp_path, moe_latent_size=16, mlp_bias=True)
    assert_same_as_whole(split_llm(folder, **EP), folder)


@slow
@pytest.mark.parametrize(
    ("ranks", "more"),
    [(4, {}), (2, {"pipeline_parallel_size": 2}), (2, {"load_format": "dummy"})],
)
def test_other_splits_and_random_weights(hybrid, split_llm, ranks, more):
    llm = split_llm(hybrid, ranks, **EP, **more)
    assert_same_as_whole(llm, hybrid, load_format=more.get("load_format"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "gptq order" else slow) for name in packing.FORMATS],
)
def test_packed_experts(hybrid, tmp_path, split_llm, name):
    folder, twin = packing.write(hybrid, tmp_path, *packing.FORMATS[name])
    llm = split_llm(folder, **EP)
    assert_holds_whole_experts(llm)
    assert experts_of(workers_of(llm)[1].model.decoder)[0].up.data.itemsize == 1
    assert_same_as_whole(llm, twin, PROMPTS[2:], tokens=2)


@slow
def test_experts_whose_formats_differ(hybrid, tmp_path, split_llm):
    folder, twin = write_uneven_experts(hybrid, tmp_path)
    assert_same_as_whole(split_llm(folder, **EP), twin, tokens=2)


@slow
@pytest.mark.parametrize("kind", ["granitemoehybrid", "qwen3_next"])
def test_fp8_experts_as_stored_and_as_they_load(checkpoint, tmp_path, split_llm, kind):
    folder, twin = write_fp8(checkpoint(kind), tmp_path / "blocks", **FP8_FORMATS["fp8 block"])
    assert_same_as_whole(split_llm(folder, **EP), twin, tokens=3)
    _, twin = write_fp8(checkpoint(kind), tmp_path / "rows")
    assert_same_as_whole(split_llm(checkpoint(kind), quantization="fp8", **EP), twin, tokens=3)


@slow
def test_a_draft_heads_experts(checkpoint, tmp_path, split_llm):
    folder = with_draft_head(checkpoint("qwen3_next"), tmp_path / "head")
    llm = split_llm(folder, speculative_config=mtp(), **EP)
    (layer,) = experts_of(workers_of(llm)[1].model.decoder.draft_head)
    assert layer.up.held == range(4, 8)
    check_random_head(llm, folder)


def test_the_size_must_divide_the_experts_and_not_their_channels(tmp_path, split_llm):
    odd = write_qwen("qwen3_next", tmp_path, num_experts=3, num_experts_per_tok=2)
    with pytest.raises(InvalidArgumentError, match="can't divide the 3 experts of this"):
        split_llm(odd, **EP)
    dummy = {"load_format": "dummy", "hf_overrides": {"num_experts": 4, "moe_intermediate_size": 7}}
    assert_holds_whole_experts(split_llm(odd, **EP, **dummy))


@slow
def test_real_processes(hybrid, caplog):
    with caplog.at_level("INFO", "stateline"):
        check(hybrid, enable_expert_parallel=True)
    assert "Each of the 2 tensor-parallel ranks holds whole experts" in caplog.text


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test runs these kernels on the GPU")
@pytest.mark.parametrize("stored", ["plain", "fp8 block", "gptq order"])
def test_the_triton_kernels_in_the_interpreter(hybrid, tmp_path, stored):
    folder = hybrid
    if stored in FP8_FORMATS:
        folder, _ = write_fp8(hybrid, tmp_path, **FP8_FORMATS[stored])
    elif stored in packing.FORMATS:
        folder, _ = packing.write(hybrid, tmp_path, *packing.FORMATS[stored])
    check(folder, PROMPTS[2:], TRITON, tokens=2, enable_expert_parallel=True)


@pytest.mark.gpu
def test_ranks_on_gpus_or_sharing_a_card(hybrid, monkeypatch):
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("STATELINE_SHARE_GPU", "1")
    check(hybrid, path=TRITON, enable_expert_parallel=True)
