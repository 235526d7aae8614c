"""`kv_offloading_size`. On a CPU, each copy ends as late as a second stream may end it."""

import ctypes
import threading
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from stateline import (
    LLM,
    AsyncLLM,
    InvalidArgumentError,
    NotEnoughMemoryError,
    UnsupportedArgumentError,
)
from stateline.config import host_memory
from stateline.tools.verify.head_check import record_drafts
from stateline.worker.offload import page_link
from stateline.worker.offload.host_pages import HostPages
from stateline.worker.startup import placement
from tests.checkpoints import random_prompts
from tests.draft_heads import mtp, with_draft_head
from tests.engine.late_link import LateLink, copying_late
from tests.engine.parity import (
    FAST_PATHS,
    assert_matches_oracle,
    counters,
    draft_model,
    make_llm,
    scored,
)
from tests.families import families
from tests.internals import (
    arena_bytes,
    engine_of,
    evict_to_host,
    record_encodings,
    worker_of,
    workers_of,
)
from tests.parallel.threads import split_llm

HOST = {"kv_offloading_size": 8 / 1024}
PARAMS = scored(4, prompt_logprobs=None)
QUICK = ("bamba", "mamba2", "llama", "mllama")
KINDS = [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in families()]
on_each_path = pytest.mark.parametrize("path", FAST_PATHS[:2])


def with_host_tier(folder, *path, start=make_llm, **arguments):
    return copying_late(start(folder, *path, **HOST, **arguments))


def loaded(llm):
    return counters(llm)["external_prefix_cache_hits"]


def assert_the_same_bits_come_back(llm, prompt):
    llm.generate(prompt, PARAMS, use_tqdm=False)
    (stayed,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    assert loaded(llm) == 0
    evict_to_host(llm)
    (restored,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    assert restored.outputs == stayed.outputs and restored.outputs[0].logprobs
    assert loaded(llm) == restored.num_cached_tokens == stayed.num_cached_tokens > 0


@on_each_path
@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_prefix_gives_the_same_bits(checkpoint, kind, path):
    llm = with_host_tier(checkpoint(kind), path)
    _, prompt = families()[kind].prompts(45, 45)  # a second one has a decoder's prompt too
    assert_the_same_bits_come_back(llm, prompt)


@on_each_path
def test_8_bit_memory_comes_back_with_its_scales(checkpoint, path):
    dtypes = {"kv_cache_dtype": "fp8", "mamba_ssm_cache_dtype": "int8"}
    llm = with_host_tier(checkpoint("bamba"), path, **dtypes)
    assert_the_same_bits_come_back(llm, random_prompts(45))


@on_each_path
def test_a_draft_models_memory_comes_back_too(checkpoint, path):
    folder = checkpoint("bamba")
    llm = with_host_tier(folder, path, speculative_config=draft_model(folder))
    assert_the_same_bits_come_back(llm, *random_prompts(45))
    counted = counters(llm)
    assert counted["spec_decode_num_accepted_tokens"] == counted["spec_decode_num_draft_tokens"] > 0


@on_each_path
def test_a_draft_head_drafts_the_same_after_a_load(checkpoint, tmp_path, path):
    folder = with_draft_head(checkpoint("qwen3_5"), tmp_path)
    llm = with_host_tier(folder, path, speculative_config=mtp())
    drafts = record_drafts(engine_of(llm))
    assert_the_same_bits_come_back(llm, *random_prompts(45))
    third = len(drafts) // 3
    assert third and drafts[third : 2 * third] == drafts[2 * third :]


def test_ranks_with_pages_of_different_sizes_share_the_size(checkpoint):
    llm = with_host_tier(checkpoint("bamba"), tensor=2, pipeline_parallel_size=3, start=split_llm)
    pinned = [worker.host_pages.bytes for worker in workers_of(llm)]
    assert len({each.shape[1] for each in pinned}) > 1
    assert 0.99 * 8 * 2**20 < sum(each.numel() for each in pinned) <= 8 * 2**20
    assert_the_same_bits_come_back(llm, *random_prompts(45))


@pytest.mark.slow
def test_ranks_in_other_processes(checkpoint):
    arguments = {"device": "cpu", "skip_tokenizer_init": True, "pipeline_parallel_size": 2}
    llm, prompts = LLM(checkpoint("bamba"), **arguments, **HOST), random_prompts(45)
    first = llm.generate(prompts, PARAMS, use_tqdm=False)
    engine_of(llm).scheduler.prefix_caching.evict_from_arena()
    assert_matches_oracle(checkpoint("bamba"), first + llm.generate(prompts, PARAMS, False))
    assert loaded(llm) == 44


@on_each_path
def test_conversations_that_outgrow_the_arena_resume_from_the_host(checkpoint, path):
    folder = checkpoint("bamba")
    room = arena_bytes(make_llm(folder), sequences=4, tokens=100)
    llm = with_host_tier(folder, path, kv_cache_memory_bytes=room, max_num_seqs=2)
    results = llm.generate(random_prompts(*[60] * 8), scored(20, prompt_logprobs=None), False)
    turns = [[*each.prompt_token_ids, *each.outputs[0].token_ids, 7] for each in results]
    results = llm.generate([{"prompt_token_ids": turn} for turn in turns], PARAMS, False)
    assert_matches_oracle(folder, results)
    assert [each.num_cached_tokens for each in results] == [79] * 8
    counted = counters(llm)
    assert counted["prefix_cache_hits"] + loaded(llm) == 8 * 79 and loaded(llm) >= 4 * 79
    queries = counted["prefix_cache_queries"] - counted["prefix_cache_hits"]
    assert counted["external_prefix_cache_queries"] == queries
    assert counted["kv_cache_usage_perc"] == 0


@on_each_path
def test_an_encoders_output_comes_back(checkpoint, path):
    llm, prompt = with_host_tier(checkpoint("bart"), path), random_prompts(30)
    encoded = record_encodings(llm)
    (first,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    evict_to_host(llm)
    (second,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    assert first.outputs == second.outputs and len(encoded) == 1


def test_salts_and_a_reset_keep_requests_apart(checkpoint):
    llm, (prompt,) = with_host_tier(checkpoint("bamba")), random_prompts(40)

    def hit(salt):
        evict_to_host(llm)
        (result,) = llm.generate(
            prompt | {"cache_salt": salt}, scored(1, prompt_logprobs=None), False
        )
        return result.num_cached_tokens

    assert [hit(salt) for salt in (None, "a", "b", "a", None)] == [0, 0, 0, 39, 39]
    assert llm.reset_prefix_cache() and [hit("a"), hit("a")] == [0, 39]


@on_each_path
def test_ctrl_c_during_a_load_spoils_no_later_request(checkpoint, path):
    llm, (one, other) = with_host_tier(checkpoint("bamba"), path), random_prompts(45, 50)
    llm.generate(one, PARAMS, use_tqdm=False)
    evict_to_host(llm)
    link = worker_of(llm).host_pages.link
    after_the_copy_starts = patch.object(link, "record", side_effect=KeyboardInterrupt)
    with after_the_copy_starts, pytest.raises(KeyboardInterrupt):
        llm.generate(one, PARAMS, use_tqdm=False)
    llm.generate(random_prompts(3), PARAMS, use_tqdm=False)  # too short for a transfer of its own
    assert not isinstance(link, LateLink) or link.ended == len(link.queued), "no step waited"
    results = llm.generate(other, PARAMS, use_tqdm=False)
    evict_to_host(llm)
    assert_matches_oracle(checkpoint("bamba"), results + llm.generate(other, PARAMS, False))
    assert counters(llm)["kv_cache_usage_perc"] == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"kv_offloading_size": 1e300},
            NotEnoughMemoryError,
            "kv_offloading_size puts .* Lower it",
        ),
        ({"kv_offloading_size": 1e-6}, InvalidArgumentError, "shortest prefix.* Raise it"),
        ({"kv_offloading_size": -1}, InvalidArgumentError, "at least 0"),
        (HOST | {"enable_prefix_caching": False}, InvalidArgumentError, "Leave one out"),
        (
            HOST | {"kv_offloading_backend": "lmcache"},
            UnsupportedArgumentError,
            "can only be 'native'",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(checkpoint, arguments, error, message):
    with pytest.raises(error, match=message):
        make_llm(checkpoint("bamba"), **arguments)


def test_only_the_ranks_on_one_machine_share_its_memory(checkpoint):
    with patch.object(placement, "free_bytes", return_value=5 * 2**20):
        with pytest.raises(NotEnoughMemoryError, match=r"puts (7\.9|8\.0). MiB on the host"):
            split_llm(checkpoint("llama"), **HOST)
        with patch("socket.gethostname", lambda: f"machine-{threading.get_ident()}"):
            assert split_llm(checkpoint("llama"), **HOST).facts.host_pages


def test_the_host_must_hold_every_replicas_tier(checkpoint):
    arguments = {"data_parallel_size": 2, "kv_offloading_size": 3, "skip_tokenizer_init": True}
    with (
        patch.object(host_memory, "free_host_bytes", return_value=5 * 2**30),
        pytest.raises(NotEnoughMemoryError, match=r"each of the 2 replicas, so it puts 6 GiB"),
    ):
        AsyncLLM(checkpoint("llama"), **arguments)


SCATTERED = [0, 1, 2, 7, 8, 4, 3], [5, 6, 7, 8, 0, 1, 2]


def test_the_driver_is_given_merged_ranges_in_its_own_types():
    """A stand-in with the driver's signature makes the copies."""
    words, size = ctypes.POINTER(ctypes.c_uint64), ctypes.c_size_t
    attributes, seen = ctypes.POINTER(ctypes.c_uint32), []

    @ctypes.CFUNCTYPE(ctypes.c_int, words, words, words, size, attributes, words, size, words, size)
    def stand_in(targets, sources, sizes, count, settings, firsts, kinds, failed, stream):
        seen.extend([count, settings[:6], firsts[:kinds], stream])
        for index in range(count):
            ctypes.memmove(targets[index], sources[index], sizes[index])
        return 0

    function = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(stand_in, ctypes.c_void_p).value)
    with patch("ctypes.CDLL", lambda name: SimpleNamespace(cuMemcpyBatchAsync=function)):
        memcpy_batch = page_link._find_memcpy_batch()
    (to, pages), source = SCATTERED, torch.randint(256, (9, 48), dtype=torch.uint8)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    memcpy_batch(*page_link.address_ranges(target, to, source, pages), 2**40)
    expected[to] = source[pages]
    assert torch.equal(target, expected) and seen == [5, [1, 0, 0, 0, 0, 1], [0], 2**40]


@pytest.mark.gpu
def test_copies_keep_their_place_between_a_gpus_steps():
    """The store must wait for a slow kernel, and the last read for both copies."""
    host, (to, pages) = HostPages(9, 2**24, torch.device("cuda", 0)), SCATTERED
    arena = torch.zeros(9, 2**24, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(10**8)
    arena += torch.arange(9, dtype=torch.uint8, device="cuda")[:, None]
    host.start([(1, True, pages, to), (2, False, pages[::-1], to)], arena)
    host.wait_for(2)
    assert arena[pages[::-1]].amin(1).tolist() == arena[pages[::-1]].amax(1).tolist() == pages
