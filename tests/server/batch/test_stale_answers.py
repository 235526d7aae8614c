"""Which changes make `run-batch`'s stored answers stale."""

import json
import os
import shutil
from dataclasses import fields
from types import SimpleNamespace

import pytest

from stateline.config.arguments import Settings
from stateline.config.engine import EngineConfig
from tests.server.batch.running import CHAT, HI, line, prompts

FILLING = [{"role": "user", "content": "x" * 43}]  # leaves a few tokens of the context
TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.mark.parametrize(
    "changed",
    [
        line("b", prompt="Other"),
        line("b", prompt="Say b", temperature=0),
        line("b", prompt="Say b", model="another"),
        line("b", CHAT, prompt="Say b"),
    ],
    ids=["prompt", "sampling", "model's name", "route"],
)
def test_a_changed_request_is_answered_again_only_when_asked(batch, changed):
    batch.write(*prompts("abc"))
    a, b, c = batch.run()
    batch.write(*prompts("a"), changed)
    log = batch.refuse()
    assert "1 answer(s)" in log and "'b'" in log and "the request" in log
    rows = batch.run("--replace-stale")
    assert [row["custom_id"] for row in rows] == ["a", "b", "c"]
    assert [rows[0], rows[2]] == [a, c] and rows[1]["id"] != b["id"]


def test_answers_dont_follow_ids_that_were_swapped(batch):
    batch.write(*prompts("ab"))
    batch.run()
    batch.write(line("a", prompt="Say b"), line("b", prompt="Say a"))
    assert "2 answer(s)" in batch.refuse()


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "chat_template.jinja"]
)
def test_a_changed_model_makes_answers_stale(batch, name):
    batch.write(*prompts("a"))
    batch.run()
    path = batch.model / name
    data, status = bytearray(path.read_bytes()), path.stat()
    if name.endswith("json"):
        data = json.dumps(json.loads(data) | {"eos_token_id": 5}).encode()
    else:
        data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "a change to the model." in batch.refuse()


def test_a_hub_model_is_known_by_its_commit(batch, tmp_path, monkeypatch):
    from stateline.loading.files import ModelFiles

    def cached(name, revision, *_):
        return SimpleNamespace(folder=tmp_path / (revision or "1" * 40), snapshot=True)

    monkeypatch.setattr(ModelFiles, "open", cached)
    batch.write(*prompts("a"))
    rows = batch.run()
    assert batch.run("--revision", rows[0]["fingerprint"]["model"]) == rows
    assert "a change to the model." in batch.refuse("--revision", "2" * 40)


@pytest.mark.parametrize(
    ("flag", "value", "stale"),
    [
        ("--dtype", "float16", "text chat tools endless"),
        ("--mamba-ssm-cache-dtype", "float16", "text chat tools endless"),
        ("--quantization", "fp8", "text chat tools endless"),
        ("--load-format", "dummy", "text chat tools endless"),
        ("--hf-overrides", '{"rope_theta": 5}', "text chat tools endless"),
        ("--seed", 0, "text chat tools endless"),
        ("--logprobs-mode", "raw_logits", "text chat tools endless"),
        ("--tokenizer", None, "text chat tools endless"),
        ("--chat-template", "{{ messages[0].content }}", "chat tools endless"),
        ("--reasoning-parser", "qwen3", "chat tools endless"),
        ("--default-chat-template-kwargs", '{"greeting": "!"}', "chat tools endless"),
        ("--generation-config", "vllm", "text chat tools endless"),
        ("--tool-call-parser", "hermes", "tools"),
        ("--max-model-len", 100, "endless"),
    ],
)
def test_a_flag_makes_stale_the_answers_that_it_bears_on(batch, folder, flag, value, stale):
    batch.write(
        line("text", prompt="Hi"),
        line("chat", CHAT, messages=HI),
        line("tools", CHAT, messages=HI, tools=TOOLS, tool_choice="none"),
        line("endless", CHAT, messages=FILLING, max_tokens=None, ignore_eos=True),
    )
    first, flags = batch.run(), [flag, folder if value is None else value]
    assert [row["error"] for row in first] == [None] * 4
    assert flag in batch.refuse(*flags).partition("a change to")[2]
    second = batch.run(*flags, "--replace-stale")
    assert [row["custom_id"] for row in second if row not in first] == stale.split()
    assert batch.run(*flags) == second
    assert flag in batch.refuse()


def test_every_setting_is_known_to_change_answers_or_not():
    """A new one that changes answers belongs in `Fingerprinter`, and in docs/batch.md."""
    from stateline.entrypoints.server.server_args import ServerArgs

    counted = """default_chat_template_kwargs generation_config override_generation_config
        model revision tokenizer tokenizer_revision skip_tokenizer_init load_format
        hf_overrides dtype mamba_ssm_cache_dtype quantization seed max_model_len chat_template
        logprobs_mode lora_modules mm_processor_kwargs kv_cache_dtype tool_call_parser
        reasoning_parser batch_invariant"""
    others = """disable_log_stats enable_force_include_usage max_log_len scheduling_policy
        engine download_dir device kernels max_num_seqs max_num_batched_tokens
        gpu_memory_utilization kv_cache_memory_bytes enforce_eager attention_backend max_images
        enable_prefix_caching speculative_config tensor_parallel_size pipeline_parallel_size
        distributed_executor_backend cpu_offload_gb served_model_name enable_auto_tool_choice
        allowed_media_domains allowed_local_media_path max_logprobs max_queued_sequences
        data_parallel_size data_parallel_rank enable_sleep_mode lora otlp_traces_endpoint
        worker_extension_cls
        enable_expert_parallel enable_log_requests kv_offloading_size language_model_only"""
    names = {field.name for kind in (Settings, EngineConfig, ServerArgs) for field in fields(kind)}
    assert names == {*counted.split(), *others.split()}


def test_an_answer_from_the_default_mode_is_stale_once_bits_must_repeat(batch):
    batch.write(*prompts("a"))
    batch.run()
    assert "--batch-invariant" in batch.refuse("--batch-invariant")


def test_what_changes_no_answer_makes_none_stale(batch, tmp_path):
    batch.write(line("a", prompt="Hi", temperature=1, model=str(batch.model)), *prompts("bc"))
    first = batch.run()
    batch.model = shutil.copytree(batch.model, tmp_path / "moved", copy_function=shutil.copy)
    (batch.model / "README.md").write_text("A model")
    respelt = line("a", stop=None, temperature=1.0, prompt="Hi", model=str(tmp_path / "model"))
    batch.write(*prompts("cb"), json.dumps(json.loads(respelt), sort_keys=True).encode())
    speed = "--max-num-seqs 7 --enforce-eager --no-enable-prefix-caching -tp 2 --dtype auto"
    assert batch.run(*speed.split(), "--max-model-len", 100) == first
    batch.write(line("a", prompt="Hi", temperature=1, model=str(batch.model)))
    assert batch.run() == first


def test_the_order_of_a_schemas_properties_counts(batch):
    def asking_for(*names):
        schema = {"type": "object", "properties": {name: {"type": "integer"} for name in names}}
        return line("a", prompt="Hi", structured_outputs={"json": schema})

    batch.write(asking_for("why", "answer"))
    assert batch.run()[0]["error"] is None
    batch.write(asking_for("answer", "why"))
    assert "the request" in batch.refuse()


def test_a_linked_image_counts_by_its_bytes(batch, tmp_path, monkeypatch):
    from stateline.entrypoints.server.codecs.chat_completions import ChatCompletionsCodec as Codec

    decode = Codec.decode  # this model takes no images
    monkeypatch.setattr(Codec, "decode", lambda fields: decode(fields | {"messages": HI}))
    image, flags = tmp_path / "a b.png", ["--allowed-local-media-path", tmp_path]
    image.write_bytes(b"a cat")
    part = {"type": "image_url", "image_url": {"url": image.as_uri()}}
    batch.write(line("a", CHAT, messages=[{"role": "user", "content": [part]}]))
    first = batch.run(*flags)
    assert first[0]["error"] is None and batch.run(*flags) == first
    image.write_bytes(b"a dog")
    assert "the request" in batch.refuse(*flags)


def test_fingerprints_are_computed_as_version_2_stored_them(batch):
    """A change here would make every answer that users have stored stale."""
    shutil.rmtree(batch.model)
    batch.model.mkdir()
    (batch.model / "config.json").write_text("{}")
    (batch.model / "tokenizer.json").write_text("{}")
    batch.write(line("a", CHAT, messages=[{"role": "user", "content": "ж€"}], top_p=0.5))
    (row,) = batch.run("--load-format", "dummy", "--chat-template", "{{ 'Hi' }}", "--seed", 3)
    assert row["format_version"] == 2
    assert row["fingerprint"] == {
        "request": "002ce7b5b79a3bf251d8b216fcb6bdb5",
        "model": "76eb54635c08a844f7fbfea5037c9b9c",
        "load_format": "dummy",
        "seed": 3,
        "chat_template": "a5aaad2794f8cc4f5b1a9d2545393707",
    }
