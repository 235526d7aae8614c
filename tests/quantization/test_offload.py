"""Offload. On a CPU, each copy happens as early, or as late, as a second stream may do it."""

from unittest import mock

import pytest
import torch

from stateline import InvalidArgumentError, NotEnoughMemoryError
from stateline.kernels.cpp import CppKernels
from stateline.layers.matrix import matrices_of
from stateline.models import build_model
from stateline.worker.offload import prefetch as offload
from tests.engine.parity import TRITON, make_llm
from tests.families import families
from tests.internals import engine_of
from tests.parallel.comparison import BUDGET, PROMPTS, assert_same_as_whole, scores

QUICK = ("bamba", "zamba2", "granitemoehybrid")
KINDS = [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in families()]
BAMBA = {"model_type": "bamba", "attn_layer_indices": [9, 18, 27], "mamba_d_state": 128}


class SlowLink:
    """A slot turns to NaN as soon as its copy may start, and is right only once it is awaited."""

    def __init__(self):
        self.log = []

    def pin(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def on_device(self, *shape):
        return torch.full(shape, 0xFF, dtype=torch.uint8)

    def fetch(self, target, source):
        self.log.append("fetch")
        target.fill_(0xFF)
        return target, source

    def wait(self, ticket):
        self.log.append("wait")
        ticket[0].copy_(ticket[1])


@pytest.fixture
def link(monkeypatch):
    link = SlowLink()
    monkeypatch.setattr("stateline.worker.startup.placement.HostLink", lambda device: link)
    return link


@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_gives_the_same_tokens(checkpoint, link, kind):
    llm = make_llm(checkpoint(kind), cpu_offload_gb=1, **BUDGET)
    assert_same_as_whole(llm, checkpoint(kind), families()[kind].prompts(1, 21), tokens=3)
    assert link.log.count("fetch") == link.log.count("wait") > 0  # a graph must end with no copy on


@pytest.mark.parametrize("more", [{}, {"quantization": "fp8"}, {"load_format": "dummy"}], ids=str)
@pytest.mark.parametrize("kib", [1, 60])
def test_a_part_is_offloaded(checkpoint, link, kib, more):
    folder = checkpoint("qwen3_next")
    llm = make_llm(folder, cpu_offload_gb=kib / 2**20, **BUDGET | more)
    assert_same_as_whole(llm, folder, PROMPTS[:2], tokens=2, **more)
    on_host = [m.on_host for m in matrices_of(engine_of(llm).executor.worker.model.decoder)]
    assert any(on_host) and not all(on_host)


def test_the_same_projections_are_fused(checkpoint, link):
    def count(gib):
        llm = make_llm(checkpoint("bamba"), cpu_offload_gb=gib, **BUDGET)
        with mock.patch.object(CppKernels, "linear_add", wraps=CppKernels.linear_add) as linear_add:
            scores(llm, PROMPTS[:1])
        return linear_add.call_count

    assert count(1) == count(0) > 0


def test_each_rank_offloads_its_own_share(checkpoint, link, split_llm):
    llm = split_llm(checkpoint("bamba"), cpu_offload_gb=50 / 2**20, **BUDGET)
    assert_same_as_whole(llm, checkpoint("bamba"), tokens=2)
    for worker in engine_of(llm).executor.workers:
        assert 50 <= offload.offloaded_bytes(worker.model.decoder, torch.float32) / 2**10 < 66


@pytest.mark.parametrize(("doubled", "ahead"), [(2**30, 2), (0, 1)])
def test_copies_run_ahead_of_their_use(checkpoint, link, monkeypatch, doubled, ahead):
    monkeypatch.setattr(offload, "_LARGEST_DOUBLED", doubled)
    llm = make_llm(checkpoint("bamba"), cpu_offload_gb=1, **BUDGET)
    assert_same_as_whole(llm, checkpoint("bamba"), PROMPTS[:1], tokens=1)
    assert link.log[:12] == ["fetch"] * ahead + ["wait", "fetch"] * (6 - ahead) + ["wait"] * ahead


def test_a_pass_that_was_cut_short_leaves_no_trace(checkpoint, link, monkeypatch):
    llm, wait = make_llm(checkpoint("bamba"), cpu_offload_gb=1, **BUDGET), link.wait

    def interrupt(ticket):
        if link.log.count("wait") == 3:
            raise KeyboardInterrupt
        wait(ticket)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(link, "wait", interrupt)
        scores(llm, PROMPTS)
    assert_same_as_whole(llm, checkpoint("bamba"), tokens=2)


@pytest.mark.parametrize("gib", [0.5, 4, 12])
def test_the_amount_is_met_closely_by_blocks_all_through_the_model(gib):
    decoder = build_model(BAMBA, {}).decoder
    offload.choose_offloaded(decoder, torch.bfloat16, int(gib * 2**30))
    assert gib <= offload.offloaded_bytes(decoder, torch.bfloat16) / 2**30 < gib + 0.1
    assert offload.staging_shape(decoder, torch.bfloat16)[1] < max(gib / 30, 0.07) * 2**30
    giving = [any(m.on_host for m in matrices_of(block)) for block in decoder.blocks]
    assert all(any(giving[first : first + 16]) for first in range(0, 64, 16))


def test_too_much_is_reported(checkpoint, link, caplog, monkeypatch):
    make_llm(checkpoint("llama"), cpu_offload_gb=1e300)
    assert "is more than can be offloaded" in caplog.text
    monkeypatch.setattr("stateline.worker.startup.placement.free_bytes", lambda device: 1000)
    with pytest.raises(NotEnoughMemoryError, match="on the host, which has only"):
        make_llm(checkpoint("llama"), cpu_offload_gb=1)


def test_the_host_must_hold_every_ranks_part(checkpoint, link, split_llm, monkeypatch):
    llm = split_llm(checkpoint("llama"), cpu_offload_gb=1)
    one = offload.offloaded_bytes(engine_of(llm).executor.workers[0].model.decoder, torch.float32)
    monkeypatch.setattr("stateline.worker.startup.placement.free_bytes", lambda device: one + 1)
    with pytest.raises(NotEnoughMemoryError, match="on the host, which has only"):
        split_llm(checkpoint("llama"), cpu_offload_gb=1)


def test_a_cpu_engine_refuses(checkpoint):
    with pytest.raises(InvalidArgumentError, match=r"cpu_offload_gb .* runs on the CPU"):
        make_llm(checkpoint("llama"), cpu_offload_gb=1)


@pytest.mark.gpu
@pytest.mark.parametrize("more", [{}, {"enforce_eager": True}, {"quantization": "fp8"}], ids=str)
def test_a_gpu_gives_the_same_bits(checkpoint, more):
    """The matrices are large enough that a kernel which didn't wait would overtake their copy."""
    more = more | {"load_format": "dummy", "hf_overrides": {"intermediate_size": 32768}}
    resident, offloaded = (
        make_llm(checkpoint("bamba"), TRITON, dtype="bfloat16", cpu_offload_gb=gib, **more)
        for gib in (0, 1)
    )
    for prompts in (PROMPTS, PROMPTS[:1]):
        assert scores(offloaded, prompts) == scores(resident, prompts)
