"""Sizing the arena, and what happens when things don't fit."""

import logging
import subprocess
import sys

import psutil
import pytest
import torch

from stateline import LLM, SamplingParams
from stateline.cache.layout import lay_out
from stateline.config import host_memory
from stateline.config.engine import EngineConfig
from stateline.errors import InvalidArgumentError, NotEnoughMemoryError
from stateline.models import build_model
from stateline.worker.startup import device
from stateline.worker.startup.sizing import fit, requested_limits
from tests.checkpoints import edit_config, random_prompts, write_checkpoint
from tests.engine.parity import TRITON, make_llm, scored
from tests.families import families
from tests.internals import engine_of, submit


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "stateline")
    return caplog


def test_the_default_length_is_cut_to_what_fits_and_the_log_says_so(checkpoint, log):
    llm = make_llm(checkpoint("llama"), kv_cache_memory_bytes=3 * 16 * 512)  # 512 bytes a token
    assert "cut from the config's 2,048 to the 48 tokens that fit" in log.text
    params = SamplingParams(max_tokens=None)
    (result,) = llm.generate(random_prompts(40), params, use_tqdm=False)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (8, "length")


@pytest.mark.parametrize("max_model_len", [None, 100])
@pytest.mark.parametrize("kind", ["mllama", "bart", "qwen3_5_images"])
def test_nothing_is_cut_for_one_sequence_if_memory_is_ample(checkpoint, log, kind, max_model_len):
    alone = {"max_num_seqs": 1, "enable_prefix_caching": False, "kv_cache_memory_bytes": None}
    make_llm(checkpoint(kind), max_model_len=max_model_len, **alone)
    assert " cut " not in log.text


def test_start_up_lines(checkpoint, log):
    make_llm(checkpoint("mamba2"), mamba_ssm_cache_dtype="float16", max_num_seqs=1000)
    for fact in ("on cpu", "float32, float16 state", "arena 4.00 MiB", "No length limit"):
        assert fact in log.text
    assert "sequences of any length fit" in log.text and "cut from 1,000" in log.text


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        ("llama", {"max_model_len": 2049}, InvalidArgumentError, "2048 positions"),
        (
            "llama",
            {"max_model_len": 99, "kv_cache_memory_bytes": 2**15},
            NotEnoughMemoryError,
            "Lower max_model_len to 64",
        ),
        ("mamba2", {"kv_cache_memory_bytes": 999}, NotEnoughMemoryError, "raise kv_cache_memory"),
        ("mamba2", {"kv_cache_memory_bytes": 2**50}, NotEnoughMemoryError, "lower kv_cache_memory"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_remedy(checkpoint, kind, arguments, error, message):
    with pytest.raises(error, match=message):
        make_llm(checkpoint(kind), **arguments)


def test_a_model_too_big_for_the_device_is_refused_before_it_loads(checkpoint):
    huge = {"hidden_size": 2**16, "intermediate_size": 2**22}
    with pytest.raises(NotEnoughMemoryError, match=r"weights need .* GiB.* smaller model"):
        LLM(checkpoint("llama"), hf_overrides=huge, load_format="dummy", skip_tokenizer_init=True)


def test_the_states_dtype_follows_the_argument_then_the_config_then_the_model(tmp_path, checkpoint):
    def state_dtype(model, **arguments):
        worker = engine_of(make_llm(model, dtype="bfloat16", **arguments)).executor.worker
        tiles = worker.runner.forward.arena.tiles
        return {view.slots.dtype for spec, view in tiles.items() if spec.precision == "state"}

    configured = edit_config(write_checkpoint("mamba2", tmp_path), mamba_ssm_cache_dtype="float32")
    assert state_dtype(checkpoint("mamba2")) == {torch.float16}
    assert state_dtype(configured) == {torch.float32}
    assert state_dtype(configured, mamba_ssm_cache_dtype="bfloat16") == {torch.bfloat16}


def test_on_the_cpu_the_arena_takes_only_what_it_uses(checkpoint):
    make_llm(checkpoint("bamba")).generate(random_prompts(50), scored(5), use_tqdm=False)
    before = psutil.Process().memory_info().rss
    llm = LLM(
        checkpoint("bamba"), device="cpu", skip_tokenizer_init=True, kv_cache_memory_bytes=2**31
    )
    llm.generate(random_prompts(50), scored(5), use_tqdm=False)
    assert psutil.Process().memory_info().rss - before < 2**31 / 16


def test_scoring_a_long_prompt_never_holds_all_its_logits(checkpoint):
    """They would take 2 GiB. Peak memory only ever rises, so this needs a process of its own."""
    program = f"""
import gc, resource
gc.disable()  # a third of the time of importing torch
from stateline import LLM, SamplingParams
llm = LLM({str(checkpoint("mamba2"))!r}, device="cpu", load_format="dummy",
          hf_overrides={{"vocab_size": 65536}}, skip_tokenizer_init=True,
          max_num_batched_tokens=8192)
gc.enable()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
(result,) = llm.generate({{"prompt_token_ids": [*range(8192)]}}, SamplingParams(prompt_logprobs=1))
print(len(result.prompt_logprobs), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    scored_tokens, growth_kib = map(int, run.stdout.split())
    assert scored_tokens == 8192 and growth_kib < 2**20


@pytest.mark.gpu
def test_a_dropped_engine_gives_its_memory_back_to_the_card(checkpoint):
    make_llm(checkpoint("bamba"), TRITON)  # the first one also loads CUDA's libraries
    before = torch.cuda.memory_reserved()
    llm = make_llm(checkpoint("bamba"), TRITON, kv_cache_memory_bytes=2**31)
    llm.generate(random_prompts(50), scored(5), use_tqdm=False)
    assert torch.cuda.memory_reserved() > before + 2**30
    del llm
    assert torch.cuda.memory_reserved() < before + 2**25


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "bamba", "jamba", "qwen3_next", "mllama"])
def test_no_step_compiles_or_waits_for_the_device(checkpoint, kind, monkeypatch):
    from triton import knobs

    llm = make_llm(checkpoint(kind), TRITON, max_num_seqs=100, kv_cache_memory_bytes=2**26)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event))
    params = [
        scored(
            1 + size % 23,
            temperature=size % 2,
            top_p=0.9,
            presence_penalty=size % 3 / 2,
            min_tokens=1,
            stop_token_ids=[1],
        )
        for size in range(1, 150)
    ]
    torch.cuda.set_sync_debug_mode("error")  # lets through only the wait for a result's event
    try:
        llm.generate(families()[kind].prompts(*range(1, 150)), params, use_tqdm=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled


def test_as_many_run_at_once_as_the_log_says(checkpoint):
    llm = LLM(
        checkpoint("llama"),
        device="cpu",
        skip_tokenizer_init=True,
        max_num_seqs=4,
        max_model_len=32,
    )
    engine = engine_of(llm)
    submit(llm, random_prompts(20, 20, 20, 20), scored(12))
    engine.step()
    assert engine.stats().running == 4


def test_384_codestral_sequences_fit_in_56_gib():
    """That is less than an 80 GB card has left beside the weights and a step."""
    config, model = EngineConfig("codestral"), build_model({"model_type": "mamba2"}, {})
    itemsizes = {"model": 2, "state": 2, "scale": 1, "float32": 4, "int32": 4}
    layout = lay_out(model.decoder.memory_specs(), itemsizes)
    _, limits = fit(config, requested_limits(config, model, None, "cuda"), layout, 56 * 2**30)
    assert 384 <= limits.max_num_seqs < 56 * 1024 / 128  # a state alone is 128 MiB


@pytest.mark.parametrize("arguments", [{"max_model_len": 1}, {"max_num_seqs": 20000}])
def test_limits_out_of_range(checkpoint, arguments):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(arguments))} must be from"):
        make_llm(checkpoint("llama"), **arguments)


def test_a_containers_limit_counts(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{psutil.Process().memory_info().rss + 2**28}\n")
    monkeypatch.setattr(host_memory, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    with pytest.raises(NotEnoughMemoryError):
        make_llm(checkpoint("llama"), kv_cache_memory_bytes=2**30)


@pytest.mark.parametrize(("multiplies", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_upcasts_on_a_cpu_without_16_bit_gemms(checkpoint, monkeypatch, multiplies, expected):
    monkeypatch.setattr(device, "cpu_multiplies", lambda dtype: multiplies)
    llm = make_llm(checkpoint("llama"), dtype="auto", hf_overrides={"dtype": "bfloat16"})
    assert llm.facts.dtype == expected


@pytest.mark.gpu
def test_two_engines_each_keep_to_their_share_of_the_card(checkpoint):
    share, before = 0.03 * torch.cuda.mem_get_info()[1], torch.cuda.memory_reserved()
    long = {"hf_overrides": {"max_position_embeddings": 2**20}, "kv_cache_memory_bytes": None}
    engines = [
        make_llm(checkpoint("llama"), TRITON, gpu_memory_utilization=0.03, **long) for _ in range(2)
    ]
    assert torch.cuda.memory_reserved() - before < 2 * share
    first, second = (
        llm.generate(random_prompts(9), scored(5), use_tqdm=False)[0] for llm in engines
    )
    assert first.outputs[0].token_ids == second.outputs[0].token_ids
