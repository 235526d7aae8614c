"""A draft head's drafts are the plain head's. A wrong one only lowers acceptance, so equal output
would prove nothing."""

import gzip
import itertools
import json
import logging
import os
import runpy
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from stateline import InvalidArgumentError, ModelLoadError, SamplingParams
from stateline.config.arguments import check_arguments
from stateline.tools.verify.head_check import record_drafts
from stateline.worker.input_batch import BatchShape, InputBatch
from tests.checkpoints import edit_config, random_prompts
from tests.draft_heads import (
    KINDS_WITH_A_HEAD,
    PlainHead,
    assert_drafts_match,
    mtp,
    with_draft_head,
)
from tests.engine.parity import (
    CPP,
    FAST_PATHS,
    ON_GPU,
    TRITON,
    assert_matches_oracle,
    counters,
    make_llm,
    scored,
)
from tests.families import families
from tests.families.delta_net import write_qwen
from tests.internals import engine_of, preempt_at, record_steps
from tests.parallel.threads import split_llm
from tests.quantization import packing
from tests.quantization.checkpoints import is_matrix, write_fp8

slow = pytest.mark.slow
on_both_paths = pytest.mark.parametrize("path", FAST_PATHS[:2])


@pytest.fixture(scope="module")
def with_head(checkpoint, tmp_path_factory):
    @cache
    def folder_of(kind):
        folder = tmp_path_factory.mktemp(kind)
        source = checkpoint(kind) if kind in families() else write_qwen(kind, folder / "plain")
        return with_draft_head(source, folder / "with-head")

    return folder_of


def generate(llm, prompts, tokens=7):
    prompts = [it if isinstance(it, dict) else {"prompt_token_ids": it} for it in prompts]
    return llm.generate(prompts, scored(tokens, prompt_logprobs=None), use_tqdm=False)


def check_every_way_to_resume(llm, head, stem, tails, tokens=7):
    """The engine's budget must be below the stem's length, so that prompts are chunked."""
    recorded, steps = record_drafts(engine_of(llm)), record_steps(llm)

    def check(*prompts):
        results = generate(llm, prompts, tokens)
        assert_drafts_match(head, recorded)
        recorded.clear()
        return results

    _, first = check(stem[:5], stem + tails[0])
    assert not first.num_cached_tokens and any(
        step.chunks and step.chunks[0].start for step in steps
    )
    # The same prompt, its next turn, and prompts that leave it at the end of a cached page.
    turn = first.prompt_token_ids + first.outputs[0].token_ids + tails[1]
    again, continued, _, branched = check(stem + tails[0], turn, stem + tails[1], stem + tails[2])
    assert again.num_cached_tokens > branched.num_cached_tokens == len(stem)
    assert continued.num_cached_tokens >= again.num_cached_tokens

    preempt_at(llm, [len(stem) + 3])
    check(stem[::-1])
    assert counters(llm)["num_preemptions"] == 1
    # A pipeline's short answers may all be over before a step has both.
    assert engine_of(llm).scheduler.stages > 1 or any(
        it.chunks and it.query_len > 1 for it in steps
    )


def check_random_head(llm, folder):
    stem, *tails = (it["prompt_token_ids"] for it in random_prompts(64, 17, 3, 1))
    check_every_way_to_resume(llm, PlainHead(folder), stem, tails, tokens=6)


@on_both_paths
@pytest.mark.parametrize(
    "kind",
    [
        "qwen3_5",
        *(pytest.param(it, marks=slow) for it in ("qwen3_next", "qwen3_5_moe", "nemotron_h")),
    ],
)
def test_drafts_are_the_plain_heads(with_head, kind, path):
    llm = make_llm(with_head(kind), path, speculative_config=mtp(), max_num_batched_tokens=24)
    check_random_head(llm, with_head(kind))


@pytest.mark.parametrize(
    ("kind", "tensor", "stages"),
    [
        ("nemotron_h", 1, 2),
        pytest.param("qwen3_5", 1, 2, marks=slow),
        pytest.param("nemotron_h", 2, 1, marks=slow),
        *(pytest.param(kind, 2, 2, marks=slow) for kind in KINDS_WITH_A_HEAD),
        pytest.param("nemotron_h", 1, 3, marks=slow),
    ],
)
def test_drafts_on_several_ranks(with_head, kind, tensor, stages):
    arguments = {"pipeline_parallel_size": stages, "max_num_batched_tokens": 12}
    llm = split_llm(with_head(kind), tensor, speculative_config=mtp(), **arguments)
    check_random_head(llm, with_head(kind))


@slow
@pytest.mark.skipif("STATELINE_SHARED" not in os.environ, reason="needs STATELINE_SHARED")
@on_both_paths
@pytest.mark.parametrize(("name", "stages"), [("qwen3.5", 1), ("nemotron-h", 1), ("qwen3.5", 2)])
def test_drafts_of_the_trained_heads(name, stages, path):
    """The oracle is the code that trained them. Here most drafts are accepted."""
    shared = Path(os.environ["STATELINE_SHARED"])
    if stages > 1 and path is not CPP:
        pytest.skip("these ranks are threads, which can't capture graphs side by side")
    training = runpy.run_path(str(shared / "experiments" / "train_small_hybrids.py"))
    folder, weights = shared / "trained" / name, training["Weights"]()
    weights |= {key: it.float() for key, it in load_file(folder / "model.safetensors").items()}
    head = training["MODELS"][name](weights)
    whole_chunks, head.trunk = (
        head.trunk,
        lambda ids: whole_chunks(F.pad(ids, (0, -len(ids[0]) % 64))),
    )

    arguments = {"speculative_config": mtp(), "max_num_batched_tokens": 40, "max_model_len": 512}
    arguments |= {"kv_cache_memory_bytes": 2**27, "skip_tokenizer_init": False}
    if stages > 1:
        llm = split_llm(folder, 1, pipeline_parallel_size=stages, **arguments)
    else:
        llm = make_llm(folder, path, **arguments)
    with gzip.open(shared / "data" / "humaneval.jsonl.gz") as lines:
        text = "".join(json.loads(line)["prompt"] for line in itertools.islice(lines, 4))
    ids = llm.get_tokenizer().encode(text)
    check_every_way_to_resume(llm, head, ids[:192], [ids[192:230], ids[240:250], ids[260:261]], 40)
    assert all(llm.get_metrics()[-1].values)


@on_both_paths
def test_drafts_after_accepted_ones_and_after_steps_with_none(checkpoint, tmp_path, path):
    folder = with_draft_head(checkpoint("qwen3_5"), tmp_path, repeats=[5, 6])
    llm = make_llm(folder, path, speculative_config=mtp())
    recorded, query_lens = record_drafts(engine_of(llm)), itertools.cycle([4, 1, 4, 4, 1, 1])
    engine_of(llm).scheduler._query_len = lambda rows: next(query_lens) if rows else 1
    params = scored(24, temperature=0, logit_bias={5: 50, 6: 49.5}, prompt_logprobs=None)
    results = llm.generate(random_prompts(1, 14), params, use_tqdm=False)
    assert_drafts_match(PlainHead(folder), recorded)
    assert_matches_oracle(folder, results)

    *_, by_position = llm.get_metrics()
    assert by_position.name == "vllm:spec_decode_num_accepted_tokens_per_pos"
    assert by_position.values == sorted(by_position.values, reverse=True) and by_position.values[2]
    assert sum(by_position.values) == counters(llm)["spec_decode_num_accepted_tokens"]


@on_both_paths
def test_the_head_draws_with_its_targets_noise(with_head, path):
    """At a high temperature the noise decides, so even a random head is mostly right."""
    params = SamplingParams(temperature=30, seed=1, max_tokens=17)
    plain, llm = (
        make_llm(with_head("qwen3_5"), path, speculative_config=it) for it in (None, mtp())
    )
    ours, expected = (it.generate(random_prompts(9), params, use_tqdm=False) for it in (llm, plain))
    assert ours[0].outputs[0].token_ids == expected[0].outputs[0].token_ids
    assert counters(llm)["spec_decode_num_accepted_tokens"] >= 10


@pytest.mark.skipif(ON_GPU, reason="there, the suite replays real graphs")
@slow
def test_triton_with_a_graphs_padding(with_head, monkeypatch):
    def padded(batch, pack=InputBatch.pack):
        tokens, single, multi, scan_chunks = batch.shape
        extra = batch.query_len * single
        return pack(batch, BatchShape(tokens + extra, 2 * single, 2 * multi, 2 * scan_chunks))

    def propose(step):
        return type(drafts := whole(step))(*(x[: len(step.decode_rows)] for x in drafts))

    monkeypatch.setattr(InputBatch, "pack", padded)
    llm = make_llm(
        with_head("qwen3_5"), TRITON, speculative_config=mtp(), max_num_batched_tokens=12
    )
    proposer = engine_of(llm).executor.worker.runner.proposer
    whole, proposer.propose = proposer.propose, propose
    recorded = record_drafts(engine_of(llm))
    assert_matches_oracle(with_head("qwen3_5"), generate(llm, random_prompts(1, 15), 6))
    assert_drafts_match(PlainHead(with_head("qwen3_5")), recorded)


def assert_same_drafts(quantized, twin, **arguments):
    engines = [
        make_llm(quantized, speculative_config=mtp(), **arguments),
        make_llm(twin, speculative_config=mtp()),
    ]
    ours, expected = (record_drafts(engine_of(llm)) for llm in engines)
    for llm in engines:
        generate(llm, random_prompts(9, 20), 5)
    assert ours == expected and ours
    return engine_of(engines[0]).executor.worker.model.decoder.draft_head


def test_a_head_is_quantized_as_it_loads(with_head, tmp_path):
    def chosen(name, tensor):
        return is_matrix(name, tensor) or name == "mtp.fc.weight"

    _, twin = write_fp8(with_head("qwen3_next"), tmp_path, chosen=chosen)
    head = assert_same_drafts(with_head("qwen3_next"), twin, quantization="fp8")
    assert head.project.weight.quantized and head.blocks[1].layer.up.quantized


@slow
@pytest.mark.parametrize(
    "name", ["modelopt fp8", "modelopt nvfp4", "compressed int4", "gptq", "compressed mxfp4"]
)
@pytest.mark.parametrize("kind", ["qwen3_next", "nemotron_h"])
def test_a_quantized_head(with_head, tmp_path, kind, name):
    """The stored tensors decide: some of these configs exclude the head, and none `mtp.fc`."""
    head = assert_same_drafts(*packing.write(with_head(kind), tmp_path, *packing.FORMATS[name]))
    assert head.blocks[0].layer.qkv.weight.quantized and head.blocks[1].layer.up.quantized
    assert bool(head.project.weight.quantized) == (kind == "nemotron_h")


@pytest.mark.parametrize("method", ["qwen3_next_mtp", "qwen3_5_mtp", "nemotron_h_mtp"])
def test_vllms_names_and_its_default_of_one_draft(with_head, method):
    llm = make_llm(with_head("qwen3_5"), speculative_config={"method": method})
    assert llm.get_metrics()[-1].values == [0]


@pytest.mark.parametrize(
    "option", [{"disable_padded_drafter_batch": True}, {"draft_sample_method": "probabilistic"}]
)
def test_vllms_options_that_change_no_answer_are_accepted(option, caplog):
    given, plain = (check_arguments("m", {"speculative_config": mtp(**it)}) for it in (option, {}))
    assert given.engine == plain.engine and f"{next(iter(option))} has no effect" in caplog.text


def test_an_unused_head_is_offered_and_not_loaded(checkpoint, with_head, caplog):
    def start(folder, **arguments):
        caplog.clear()
        with caplog.at_level(logging.INFO, "stateline"):
            return make_llm(folder, **arguments).facts.weight_bytes, caplog.text.count('"mtp"')

    # Qwen3-Next's config always allows a head.
    size, offers = start(checkpoint("qwen3_next"))
    assert not offers and start(with_head("qwen3_next")) == (size, 1)
    larger, offers = start(with_head("qwen3_next"), speculative_config=mtp())
    assert larger > size and not offers


def test_a_head_under_the_language_models_prefix(with_head, tmp_path):
    folder = shutil.copytree(with_head("qwen3_5"), tmp_path / "renamed")
    tensors = load_file(folder / "model.safetensors")
    renamed = {
        name.replace("mtp.", "model.language_model.mtp."): it for name, it in tensors.items()
    }
    save_file(renamed, folder / "model.safetensors")
    llm = make_llm(folder, speculative_config=mtp())
    recorded = record_drafts(engine_of(llm))
    generate(llm, random_prompts(4))
    assert_drafts_match(PlainHead(with_head("qwen3_5")), recorded)


@pytest.mark.parametrize(
    ("kind", "error", "cause"),
    [
        ("llama", InvalidArgumentError, "config of this LlamaForCausalLM has no draft head"),
        ("nemotron_h", InvalidArgumentError, "config of this NemotronHForCausalLM has no draft"),
        ("qwen3_next", ModelLoadError, r"has no draft head: no tensor is named mtp\."),
    ],
)
def test_a_model_without_a_head_is_refused(checkpoint, kind, error, cause):
    with pytest.raises(error, match=cause):
        make_llm(checkpoint(kind), speculative_config=mtp())


@pytest.mark.parametrize(
    ("tensor", "config", "cause"),
    [
        (None, {}, r"1 missing: mtp\.layers\.0\.eh_proj\.weight"),
        (torch.ones(64, 64), {}, r"eh_proj\.weight is \[64, 64\] instead of \[64, 128\]"),
        (None, {"num_nextn_predict_layers": 2}, "num_nextn_predict_layers to 2"),
        (None, {"mtp_layers_block_type": ["mamba", "moe"]}, "a draft head other than attention"),
    ],
)
def test_a_broken_head_is_refused_only_if_it_is_used(with_head, tmp_path, tensor, config, cause):
    folder = edit_config(shutil.copytree(with_head("nemotron_h"), tmp_path / "broken"), **config)
    tensors = load_file(folder / "model.safetensors") | {"mtp.layers.0.eh_proj.weight": tensor}
    save_file(
        {name: it for name, it in tensors.items() if it is not None}, folder / "model.safetensors"
    )
    with pytest.raises(ModelLoadError, match=cause):
        make_llm(folder, speculative_config=mtp())
    assert generate(make_llm(folder), random_prompts(3), 1)[0].finished
