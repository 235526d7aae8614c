"""Sleep gives memory back, and the engine answers as before once it is awake and whole."""

import psutil
import pytest
import torch

from benchmarks import rollouts as benchmark
from stateline import EngineUnavailableError, InvalidArgumentError
from stateline.layers.weight import weights_of
from tests.engine.parity import FAST_PATHS, TRITON, counters, draft_model, make_llm
from tests.internals import worker_of
from tests.parallel.threads import split_llm
from tests.rollouts.trainer import (
    answers,
    assert_answers_as,
    direct_model,
    reload,
    tensors_of,
    transformers_model,
)

MIB = 2**20


@pytest.mark.parametrize("path", FAST_PATHS)
def test_level_1_keeps_the_weights_and_wakes_by_tags(checkpoint, path):
    llm = make_llm(checkpoint("bamba"), path, enable_sleep_mode=True, kv_offloading_size=8 / 1024)
    first = answers(llm)
    for tags in (["weights", "kv_cache"], ["kv_cache", "weights"]):
        llm.sleep()
        llm.sleep()
        assert not llm.wake_up(tags[:1]) and llm.llm_engine.is_sleeping()
        with pytest.raises(EngineUnavailableError, match=f"asleep. Wake its {tags[1]} with"):
            answers(llm)
        assert llm.wake_up(tags[1:]) and llm.wake_up()
        assert torch.equal(answers(llm), first)
    assert counters(llm)["prefix_cache_hits"] == counters(llm)["external_prefix_cache_hits"] == 0


@pytest.mark.parametrize("levels", [[2], [1, 2], [2, 1]], ids=str)
def test_level_2_needs_every_weight_again(checkpoint, levels):
    llm = make_llm(folder := checkpoint("llama"), enable_sleep_mode=True)
    first, (*most, last) = answers(llm), tensors_of(folder).items()
    for level in levels:
        llm.sleep(level)
    with pytest.raises(EngineUnavailableError, match=r"wake_up\(tags=\['weights'\]\)"):
        direct_model(llm).load_weights(most)
    assert llm.wake_up()
    assert not worker_of(llm).model.decoder.embedding.data.any()
    direct_model(llm).load_weights(most)
    with pytest.raises(EngineUnavailableError, match=f"lacks weights.*level 2.*{last[0]}"):
        answers(llm)
    direct_model(llm).load_weights([last])
    assert torch.equal(answers(llm), first)


def test_a_reload_with_no_folder_never_goes_back_to_an_older_one(old, new):
    llm = make_llm(old, enable_sleep_mode=True)
    reload(llm, weights_path=new)
    llm.sleep(level=2)
    llm.wake_up()
    reload(llm)
    assert_answers_as(llm, new)
    for arguments in {"weights_path": new / "absent"}, {}:  # another rank may have found it
        with pytest.raises(InvalidArgumentError, match="weights_path"):
            reload(llm, **arguments)


@pytest.mark.parametrize("path", FAST_PATHS[:2])
def test_level_2_keeps_what_no_trainer_sends(checkpoint, path):
    """A router's bias is no parameter in transformers, and a draft model isn't trained."""
    folder = checkpoint("nemotron_h")
    llm = make_llm(folder, path, enable_sleep_mode=True, speculative_config=draft_model(folder))
    llm.sleep(level=2)
    llm.wake_up()
    reload(llm, weights_iterator=transformers_model(folder).named_parameters())
    assert_answers_as(llm, folder, path=path)
    counted = counters(llm)
    assert counted["spec_decode_num_accepted_tokens"] == counted["spec_decode_num_draft_tokens"] > 0


@pytest.mark.slow
def test_every_rank_sleeps(checkpoint):
    llm = split_llm(checkpoint("llama"), 2, pipeline_parallel_size=2, enable_sleep_mode=True)
    first = answers(llm)
    llm.sleep(level=2)
    llm.wake_up()
    reload(llm)
    assert torch.equal(answers(llm), first)


def test_level_0_only_pauses_and_bad_arguments_change_nothing(checkpoint):
    llm = make_llm(checkpoint("llama"))
    answers(llm)
    llm.sleep(level=0)
    with pytest.raises(EngineUnavailableError, match="paused"):
        answers(llm)
    assert not llm.wake_up(["weights"]) and llm.wake_up(["scheduling"])
    for call, message in [
        (lambda: llm.sleep(1), "started with enable_sleep_mode"),
        (lambda: llm.sleep(3), "level must be at most 2"),
        (lambda: llm.sleep(0, mode="later"), "mode must be one of"),
        (lambda: llm.wake_up("weights"), "tags must be a list"),
        (lambda: llm.wake_up(["graphs"]), "Each tag must be one of"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    answers(llm)
    assert counters(llm)["prefix_cache_hits"] > 0


def test_a_cpu_gets_the_arena_back(checkpoint):
    llm = make_llm(checkpoint("llama"), enable_sleep_mode=True, kv_cache_memory_bytes=32 * MIB)
    awake = psutil.Process().memory_info().rss
    llm.sleep()
    assert awake - psutil.Process().memory_info().rss > 30 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_a_gpu_gets_its_memory_back_and_the_graphs_still_run(checkpoint, level):
    """It reads the card's free memory, so nothing else may be using the card."""
    wide = {"intermediate_size": 2**19}  # 768 MiB of weights
    sizes = {
        "hf_overrides": wide,
        "kv_cache_memory_bytes": 1024 * MIB,
        "max_num_batched_tokens": 32,
    }
    llm = make_llm(
        checkpoint("llama"), TRITON, enable_sleep_mode=True, load_format="dummy", **sizes
    )
    weights = weights_of(worker_of(llm).model.decoder)
    saved = {
        name: weight.data[first_row : first_row + rows].cpu()
        for weight in weights
        for name, first_row, rows in weight.stored_rows()
    }
    first, free = answers(llm), torch.cuda.mem_get_info()[0]

    llm.sleep(level)
    assert torch.cuda.mem_get_info()[0] - free > (1024 + 760) * MIB
    torch.full((2048 * MIB,), 0xFF, dtype=torch.uint8, device="cuda")  # a trainer uses the memory
    llm.wake_up()
    if level == 2:
        reload(llm, weights_iterator=saved)
    assert llm.facts.uses_graphs and torch.equal(answers(llm), first)

    del llm, weights
    assert torch.cuda.mem_get_info()[0] - free > (1024 + 760) * MIB


@pytest.mark.slow
def test_the_benchmark_runs(checkpoint):
    llm = make_llm(checkpoint("bamba"), enable_sleep_mode=True, max_num_seqs=2)
    report = benchmark.measure(llm, repeats=2)
    assert len(report["level_2_to_a_token"]) == 2 and report["held_gib"]["level 2"] > 0
