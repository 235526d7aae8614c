"""`stateline run-batch`. Most runs share one engine, and go through `main` in this process."""

import errno
import json
import os
import resource
import shutil
import threading
from contextlib import closing, suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.main
from hypothesis import given, settings
from hypothesis import strategies as st

from stateline.config.arguments import Settings, check_arguments
from stateline.config.engine import EngineConfig
from stateline.errors import GenerationError, ModelLoadError
from tests.server.forking import ForkedCommand, ForkedEngine, engines_from
from tests.server.running import ON_CPU, run_in_process

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
FILLING = [{"role": "user", "content": "x" * 43}]  # leaves a few tokens of the context
TOOLS = [{"type": "function", "function": {"name": "now"}}]
# The first release wrote these results, for these requests.
VERSION_1 = Path(__file__).with_name("batch_version_1")
build_commands_once = cache(typer.main.get_command)  # it takes longer than a small run


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": {"max_tokens": 3} | body}
    return json.dumps(request).encode()


def prompts(names):
    return [line(str(name), prompt=f"Say {name}") for name in names]


def command(folder, source, target):
    """Start a run in a process of its own, with its log beside `target`."""
    words = ["run-batch", "-i", source, "-o", target, "--model", folder, *ON_CPU]
    return ForkedCommand(words, target.with_name("log"))


def rows_of(target):
    return sorted(map(json.loads, target.read_bytes().splitlines()), key=lambda row: row["line"])


@pytest.fixture(scope="module")
def engine(folder):
    from stateline.entrypoints.async_engine import AsyncEngine

    small = {"device": "cpu", "dtype": "float32", "max_num_seqs": 2, "max_model_len": 64}
    with engines_from(ForkedEngine):
        engine = AsyncEngine(check_arguments(folder, small))
    with closing(engine):
        yield engine


class Batch:
    """An input and an output, and the command that goes from one to the other."""

    def __init__(self, model, scratch, capsys, monkeypatch):
        self.model, self._capsys, self._monkeypatch = model, capsys, monkeypatch
        self.source, self.target = scratch / "in.jsonl", scratch / "out.jsonl"

    def write(self, *lines):
        self.source.write_bytes(b"".join(each + b"\n" for each in lines))

    def attempt(self, *flags):
        words = ["run-batch", self.model, "-i", self.source, "-o", self.target, *flags]
        return run_in_process(*words), self._capsys.readouterr().err

    def run(self, *flags):
        status, log = self.attempt(*flags)
        assert status == 0, log
        return rows_of(self.target)

    def fail(self, *flags):
        status, log = self.attempt(*flags)
        assert status == 1, log
        return log

    def refuse(self, *flags):
        before = self.target.read_bytes()
        log = self.fail(*flags)
        assert self.target.read_bytes() == before
        return log

    def meanwhile(self, action, prompt):
        """Call `action` once, when the run reaches this prompt."""
        from stateline.entrypoints.server.generation.service import GenerationService

        prepare, pending = GenerationService.prepare, [action]

        async def hooked(service, request, key_index):
            if request.prompt == [prompt] and pending:
                pending.pop()()
            return await prepare(service, request, key_index)

        self._monkeypatch.setattr(GenerationService, "prepare", hooked)


@pytest.fixture
def batch(engine, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "stateline.entrypoints.server.batch.batch_runner.AsyncEngine", lambda _: engine
    )
    monkeypatch.setattr(typer.main, "get_command", build_commands_once)
    monkeypatch.setattr(engine, "close", lambda: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return Batch(shutil.copytree(folder, tmp_path / "model"), tmp_path, capsys, monkeypatch)


@pytest.fixture(params=["roomy", "full", "over quota"])
def disk(request, monkeypatch):
    """Whether there is room for a second copy of the results."""
    if request.param == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    elif request.param == "over quota":
        sync = os.fsync

        def refusing(descriptor):
            if Path(f"/proc/self/fd/{descriptor}").resolve().name != "out.jsonl":
                raise OSError(errno.EDQUOT, "Disk quota exceeded")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", refusing)
    return request.param


# The input


def test_bad_lines_become_rows_and_a_rerun_resumes(batch):
    chat = line("b", CHAT, messages=HI)
    lines = [line("a", prompt="Hi"), b"", chat, b'{"\xff', line("a", prompt="Again"), line("c")]
    batch.source.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))  # as Windows saves it
    assert "5/5" in batch.attempt()[1]
    first = rows_of(batch.target)
    kinds = [row["response"]["body"]["object"] for row in first[:2]]
    assert kinds == ["text_completion", "chat.completion"]
    assert [row["error"]["message"][:7] for row in first[2:]] == ["Line 4:", "Line 5:", "Line 6:"]

    batch.write(*lines[:3], line("c", prompt="Mended"))
    batch.target.write_bytes(batch.target.read_bytes() + b'{"id":"batch_req_1","cust')  # killed
    *kept, added = batch.run()
    assert kept == first[:2] and (added["custom_id"], added["error"]) == ("c", None)


def test_joined_files_may_come_through_a_pipe_and_go_through_a_link(folder, tmp_path):
    link, target = tmp_path / "link", tmp_path / "out.jsonl"
    link.symlink_to(target)
    text = "".join(f"\ufeff{line(name, prompt='Hi').decode()}\n" for name in "ab")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[text, "utf-8"], daemon=True).start()
    assert command(folder, pipe, link).wait(120) == 0
    outcomes = [(row["custom_id"], row["error"]) for row in rows_of(target)]
    assert outcomes == [("a", None), ("b", None)] and link.is_symlink()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_utf_16_is_refused_with_the_remedy(batch, encoding):
    batch.source.write_text(line("a", prompt="Hi").decode() + "\r\n", encoding)
    log = batch.fail()
    assert "UTF-16" in log and "save it as UTF-8" in log and not batch.target.exists()


@pytest.mark.parametrize(("in_array", "indent"), [(True, None), (True, 2), (False, 2)])
def test_json_that_isnt_in_lines_is_refused_with_the_remedy(batch, in_array, indent):
    requests = list(map(json.loads, prompts("ab")))
    values = [requests] if in_array else requests
    batch.write(*(json.dumps(value, indent=indent).encode() for value in values))
    log = batch.fail()
    assert "No line of" in log and "jq -c" in log and not batch.target.exists()


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\n \n"])
def test_only_line_ends_part_requests(batch, line_end):
    names = ["a\u2028b", "c\x85d", "é"]
    requests = (json.dumps(json.loads(each), ensure_ascii=False) for each in prompts(names))
    batch.source.write_bytes(line_end.join(requests).encode())
    assert [(row["custom_id"], row["error"]) for row in batch.run()] == [(n, None) for n in names]


@pytest.mark.parametrize("excess", [1, 2, 3, 500])
def test_a_line_past_the_limit_fails_alone(batch, monkeypatch, excess):
    monkeypatch.setattr("stateline.entrypoints.server.request_limits.BODY_BYTES", 200)
    batch.write(line("a", prompt="Hi").ljust(200 + excess), line("b", prompt="Hi").ljust(200))
    long, fitting = batch.run()
    assert "longer than 200 characters" in long["error"]["message"]
    assert (fitting["custom_id"], fitting["line"], fitting["error"]) == ("b", 2, None)


@pytest.mark.parametrize("error", [GenerationError("Its logits are NaN."), KeyError("NaN")])
def test_a_request_that_fails_while_it_runs_fails_alone(batch, monkeypatch, error):
    from stateline.entrypoints.server.generation.events import Generation

    take_all, pending = Generation.take_all, [error]

    async def failing(generation, stream):
        if generation.requests[0].output.prompt == "Say b" and pending:
            raise pending.pop()
        return await take_all(generation, stream)

    monkeypatch.setattr(Generation, "take_all", failing)
    batch.write(*prompts("abc"))
    a, b, c = batch.run()
    assert a["response"] and c["response"] and "NaN" in b["error"]["message"]
    assert [row["error"] for row in batch.run()] == [None] * 3


@pytest.mark.parametrize("change", ["cut", "rewritten", "extended"])
def test_an_input_that_changes_fails_the_run(batch, change):
    padded = [each.ljust(20_000) for each in prompts("abcdefghijkl")]  # more than is read ahead
    changed = {
        "cut": padded[:8],
        "rewritten": [*padded[:8], *(each.replace(b"Say", b"Ask") for each in padded[8:])],
        "extended": [*padded, *prompts("m")],
    }[change]
    batch.write(*padded)
    batch.meanwhile(lambda: batch.write(*changed), "Say a")
    assert "changed during the run" in batch.fail()
    first = rows_of(batch.target)
    assert [row["error"] for row in first] == [None] * (12 if change == "extended" else 8)
    rows = batch.run()
    assert rows[: len(first)] == first and len(rows) == len(changed)


# Other writers


@pytest.mark.parametrize("name", ["out.jsonl", "link"])
def test_a_second_run_is_refused_and_changes_nothing(batch, tmp_path, name):
    batch.write(line("bad"))
    batch.run()
    batch.target.write_bytes(batch.target.read_bytes() + VERSION_1_ANSWERS[0])  # so it's rewritten
    (tmp_path / "link").symlink_to(batch.target)

    logs = []
    batch.meanwhile(lambda: logs.append(batch.refuse("-o", tmp_path / name)), "Say 5")
    batch.write(*prompts(range(10)))
    assert [row["error"] for row in batch.run()] == [None] * 11
    assert "Another run is writing" in logs[0]


def test_a_second_process_is_refused_before_its_model_is_looked_at(batch):
    runs = []
    batch.meanwhile(
        lambda: runs.append(command("./mistyped/", batch.source, batch.target).wait(120)), "Say 5"
    )
    batch.write(*prompts(range(10)))
    assert [row["error"] for row in batch.run()] == [None] * 10
    assert runs == [1] and "Another run is writing" in batch.target.with_name("log").read_text()


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_an_output_that_is_deleted_or_emptied_fails_the_run(batch, change):
    batch.write(*prompts(range(10)))
    batch.meanwhile(lambda: change(batch.target), "Say 8")
    assert "Another program moved or changed" in batch.fail()
    assert len(batch.run()) == 10


def test_a_model_that_cant_load_costs_no_row(batch, monkeypatch):
    def unloadable(_):
        raise ModelLoadError("It doesn't load.")

    batch.write(line("a", prompt="Hi"), line("bad"))
    batch.run()
    monkeypatch.setattr("stateline.entrypoints.server.batch.batch_runner.AsyncEngine", unloadable)
    assert "doesn't load" in batch.refuse("--seed", 1, "--replace-stale")


# Stale answers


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


# Stored files


VERSION_1_ROWS = (VERSION_1 / "results.jsonl").read_bytes().splitlines(keepends=True)
VERSION_1_ANSWERS = [row for row in VERSION_1_ROWS if json.loads(row)["error"] is None]


def test_a_file_of_version_1_resumes(batch, disk):
    shutil.copy(VERSION_1 / "results.jsonl", batch.target)
    batch.target.chmod(0o640)
    requests = (VERSION_1 / "requests.jsonl").read_bytes()
    batch.source.write_bytes(requests.replace(b'"temperature": -1', b'"temperature": 1'))
    for flags in [], ["--replace-stale"]:
        outcomes = [(row["custom_id"], not row["error"]) for row in batch.run(*flags)]
        answered = [(name, True) for name in ("text", "too hot", "chat ж€", "scores")]
        assert outcomes == [*answered[:2], (None, False), *answered[2:]]
        stored = batch.target.read_bytes()
        assert (stored if disk == "roomy" else stored.lstrip()).startswith(
            b"".join(VERSION_1_ANSWERS)
        )
    assert batch.target.stat().st_mode & 0o777 == 0o640
    assert {path.name for path in batch.target.parent.iterdir()} == {
        "in.jsonl",
        "out.jsonl",
        "model",
    }


def edited(row, without=None, **changes):
    changed = {key: value for key, value in json.loads(row).items() if key != without} | changes
    return json.dumps(changed, sort_keys=True).encode() + b"\n"


# What happened to the rows for a, b and c, and which of them still count.
ODD_FILES = {
    "no error key": (lambda a, b, c: a + edited(b, without="error") + c, "abc"),
    "no response": (lambda a, b, c: a + edited(b, without="response") + c, "ac"),
    "status 500": (lambda a, b, c: a + b.replace(b'code":200', b'code":500') + c, "ac"),
    "trailing NULs": (lambda a, b, c: a + b + b"\0" * 5000, "ab"),
    "NULs for a line end": (lambda a, b, c: a + b[:-1] + b"\0" * 9, "ab"),
    "NULs in a row": (lambda a, b, c: a + b[:50] + b"\0" * 9000 + b[90:] + c, "ac"),
    "NULs before a row": (lambda a, b, c: a + b"\0" * 99 + c, "ac"),
    "only NULs": (lambda a, b, c: b"\0" * 99, ""),
    "joined to a cut file": (lambda a, b, c: a + b[:99] + c, "ac"),
    "no last line end": (lambda a, b, c: a + b[:-1], "ab"),
    "saved on Windows": (lambda *rows: b"\xef\xbb\xbf" + b"\r\n".join(rows), "abc"),
    "CRLF": (lambda *rows: b"".join(rows).replace(b"\n", b"\r\n"), "abc"),
}


@pytest.mark.parametrize("disk", ["roomy", "full"], indirect=True)
@pytest.mark.parametrize("kind", ODD_FILES)
def test_an_odd_file_resumes(batch, disk, kind):
    batch.write(*prompts("abc"))
    ids = {row["id"] for row in batch.run()}
    rows = sorted(batch.target.read_bytes().splitlines(True), key=lambda it: json.loads(it)["line"])
    damage, kept = ODD_FILES[kind]
    batch.target.write_bytes(damage(*rows))
    resumed = batch.run()
    outcomes = [(row["custom_id"], row["response"]["status_code"]) for row in resumed]
    assert outcomes == [("a", 200), ("b", 200), ("c", 200)]
    assert "".join(row["custom_id"] for row in resumed if row["id"] in ids) == kept


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Precious", "Line 1 of"),
        (b'{"id": 1, "text": "Precious"}\n', "Line 1 of"),
        (b"".join(VERSION_1_ROWS) + b"A note\n", "Line 6 of"),
        (b"".join(VERSION_1_ROWS).replace(b'"line":1', b'"line":one'), "Line 3 of"),
        (b"".join(VERSION_1_ROWS).decode().encode("utf-16"), "in UTF-8"),
        (edited(VERSION_1_ROWS[0], format_version=3), "Upgrade Stateline"),
    ],
    ids=["text", "other JSON", "a note", "a slip in editing", "UTF-16", "a later version"],
)
def test_another_file_is_never_overwritten(batch, content, message):
    batch.write(*prompts("a"))
    batch.target.write_bytes(content)
    assert message in batch.refuse("--replace-stale")


def test_the_input_is_never_overwritten(batch):
    batch.write(*prompts("a"))
    batch.target = batch.source
    assert "Name another file" in batch.refuse()


@settings(max_examples=60)
@given(st.lists(st.integers(0, 9000) | st.none(), max_size=6), st.integers(0, 8), st.integers(1))
def test_a_kill_while_rows_are_blanked_loses_no_answer(tmp_path_factory, errors, writes, cut):
    """Each number is the length of an error row, and each None is an answer."""
    from stateline.entrypoints.server.batch.results_file import ResultsFile

    path, answer = tmp_path_factory.getbasetemp() / "killed.jsonl", VERSION_1_ANSWERS[0]
    failed = VERSION_1_ROWS[0]
    rows = [answer if n is None else failed.replace(b"JSON", b"}" * n, 1) for n in errors]
    path.write_bytes(b"".join(rows) + answer[: cut % (len(answer) - 1)])
    left, write = iter(range(writes)), os.pwrite

    def until_killed(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        patch.setattr(os, "pwrite", until_killed)
        with suppress(KeyboardInterrupt), ResultsFile.open(path) as results:
            results.keep_only(results.answers)
    with ResultsFile.open(path) as results:
        results.keep_only(results.answers)
    assert path.read_bytes().splitlines(keepends=True) == [answer] * errors.count(None)


def test_a_disk_that_fills_leaves_whole_rows(batch):
    batch.write(*prompts(range(10)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status, log = batch.attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Can't write" in log and "A rerun will resume" in log
    first, rows = rows_of(batch.target), batch.run()
    assert first and all(row in rows for row in first) and len(rows) == 10


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named(batch):
    batch.write(line("bad"))
    assert "Error: Can't write /dev/full: No space" in batch.fail("-o", "/dev/full")
