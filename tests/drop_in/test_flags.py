"""The flag table, and the command line's spellings. Nothing here starts an engine."""

import shlex
import sys
from argparse import ArgumentParser
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import pytest

from stateline import EngineArgs, InvalidArgumentError, UnsupportedArgumentError, cli
from stateline.config.arguments import Settings, check_arguments
from stateline.config.flag_table import FLAGS, LLM_ARGUMENTS, SHORT_FLAGS, as_flag
from stateline.config.flag_table.engine_flags import ENGINE_FLAGS
from stateline.config.flag_table.ignored_flags import IGNORED_FLAGS
from stateline.config.flag_table.refused_flags import REFUSED_FLAGS
from stateline.config.flag_table.server_flags import HTTP_FLAGS, SERVICE_FLAGS
from stateline.entrypoints.server.server_args import HttpArgs, ServerArgs
from tests.drop_in.flag_manual import manual

HERE = Path(__file__).parent


class Parsed(NamedTuple):
    settings: Settings
    args: ServerArgs
    http: HttpArgs


@pytest.fixture
def serve(monkeypatch, capsys):
    """Parses `serve`'s flags. Returns what the server would start from, or the status and error."""
    started = []
    monkeypatch.setattr(
        "stateline.entrypoints.server.http.launcher.serve", lambda *it: started.append(Parsed(*it))
    )

    def parse(flags, command="serve m"):
        with pytest.raises(SystemExit) as ending:
            cli.main(shlex.split(f"{command} {flags}"))
        return (ending.value.code, capsys.readouterr().err) if ending.value.code else started.pop()

    assert "torch" in sys.modules  # or `serve` would keep it out of this process
    return parse


def lines_of(name):
    return [line.split() for line in (HERE / name).read_text().splitlines()[1:]]


def test_the_table_has_every_flag_of_vllm():
    by_spelling = {as_flag(name): name for name in FLAGS} | SHORT_FLAGS
    for takes, *spellings in lines_of("vllm_serve_flags.txt"):
        if spellings[0] not in ("--config", "--model"):
            (name,) = {by_spelling[spelling] for spelling in spellings}
            assert {bool: "switch", list[str]: "list"}.get(FLAGS[name].flag_type, "value") == takes


def test_the_table_has_every_argument_of_vllm():
    names = {name for line in lines_of("vllm_llm_arguments.txt") for name in line}
    assert names - LLM_ARGUMENTS.keys() == {"model"}


def test_a_flag_is_of_one_kind():
    tables = ENGINE_FLAGS, SERVICE_FLAGS, HTTP_FLAGS, IGNORED_FLAGS, REFUSED_FLAGS
    assert sorted(name for table in tables for name in table) == sorted(FLAGS)


def test_the_server_holds_each_flag_that_it_obeys():
    assert {field.name for field in fields(ServerArgs)} == SERVICE_FLAGS.keys()
    assert {field.name for field in fields(HttpArgs)} == HTTP_FLAGS.keys()


def test_the_manual_is_the_tables():
    assert (HERE.parents[1] / "docs" / "flags.md").read_text() == manual(), "run `make docs`"


def test_each_ignored_flag_gets_one_line_and_changes_nothing(serve, caplog):
    flags = [
        as_flag(name) + " secret" * (flag.flag_type is not bool)
        for name, flag in IGNORED_FLAGS.items()
    ]
    assert serve(" ".join(flags)) == serve("")
    assert [line.split()[0] for line in caplog.messages] == list(map(as_flag, IGNORED_FLAGS))
    assert "secret" not in caplog.text


def test_each_refused_argument_is_named_with_its_remedy():
    for name, flag in REFUSED_FLAGS.items():
        with pytest.raises(UnsupportedArgumentError) as refusal:
            check_arguments("m", {name: True if flag.flag_type is bool else "secret"})
        message = str(refusal.value)
        assert message.startswith(name) and flag.remedy in message and "secret" not in message
        for value in (None, False, *flag.accepted):
            assert check_arguments("m", {name: value}) == check_arguments("m", {})


@pytest.mark.parametrize(
    ("theirs", "plain"),
    [
        ("--max_model_len=12K", "--max-model-len 12288"),
        ("--max-model-len 32.3k", "--max-model-len 32300"),
        ("--max-model-len auto --quantization None", ""),
        ("--max-model-len -1", ""),
        ("--kv-cache-memory 2G", f"--kv-cache-memory-bytes {2**31}"),
        ("--tensor-parallel 2 -pp=2 -q fp8", "-tp 2 --pipeline-parallel-size 2 --quantization fp8"),
        ("--device-memory-utilization 0.5", "--gpu-memory-utilization 0.5"),
        ("-O0", "--enforce-eager"),
        ("-O 0", "--enforce-eager"),
        ("-O=0", "--enforce-eager"),
        ("-O3 -cc.mode=3 -ac.backend FLASHINFER --no-enable-lora", ""),
        ("--load-format fastsafetensors --attention-backend FLASHINFER", ""),
        ("--structured-outputs-config.backend xgrammar --runner generate", ""),
        ("--disable-prefix-caching", "--no-enable-prefix-caching"),
        ("--enable-log-requests --disable-log-requests", ""),
        ("--api-key a b --api-key c", """--api-key '["a", "b", "c"]'"""),
        (
            """--hf-overrides '{"a": 1k, "b": "1k"}'""",
            "--hf-overrides.a 1000 --hf-overrides.b '\"1k\"'",
        ),
        (
            "--hf-overrides.a_b.c 2K --hf_overrides.a_b.d=x.y "
            "--hf-overrides.e+ x,y --hf-overrides.e+ z",
            """--hf-overrides '{"a_b": {"c": 2048, "d": "x.y"}, "e": ["x", "y", "z"]}'""",
        ),
        (
            "-sc.method mtp -sc.num_speculative_tokens 2 -sc.moe_backend triton",
            "--spec-method mtp --spec-tokens 2",
        ),
    ],
)
def test_vllms_spellings(serve, theirs, plain):
    assert isinstance(parsed := serve(theirs), Parsed), parsed
    assert parsed == serve(plain)
    assert not plain or parsed != serve("")


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        ("--max-model-lenght 8", 2, "Did you mean --max-model-len?"),
        ("--moe-bakend triton", 2, "Did you mean --moe-backend?"),
        ("--max-num 8", 2, "No such option"),
        ("--max-model-len 1.5K", 2, "a size such as"),
        ("--moe-backend --enforce-eager", 2, "--moe-backend needs a value"),
        ("--enforce-eager=false", 2, "takes no value"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", 2, "already has a value"),
        ("--hf-overrides" + ".a" * 33 + " 1", 2, "nested keys"),
        ("--max-num-seqs auto", 1, "max_num_seqs must be an integer"),
        ("-O7", 1, "optimization_level"),
        ("--port 65536", 1, "--port must be at most"),
        ("--middleware a.b", 1, "--middleware isn't supported"),
        ("-dcp 2", 1, "--decode-context-parallel-size can only be 1"),
        ("--tool-parser-plugin mine.py --tool-call-parser mine", 1, "'hermes'"),
        ("--default-chat-template-kwargs.tools 1", 1, "can't set 'tools'"),
        ("--generation-config /no/such/folder", 1, "must be a folder"),
        ("--config /no/such.yaml", 1, "Can't read --config"),
    ],
)
def test_mistakes_are_named(serve, flags, status, complaint):
    found, error = serve(flags)
    assert found == status and complaint in error


def test_a_servers_flag_is_no_abbreviation_in_another_command(serve):
    status, error = serve("--reasoning-parser qwen3", command="plan m")
    assert status == 2 and "a flag of serve" in error


def test_a_config_file_gives_way_to_the_command_line(serve, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        """
        model: from-file
        port: 1
        max_model_len: 8k
        served-model-name: [a, b]
        api-key: [old]
        enable-prefix-caching: false
        enforce-eager: true
        trust-remote-code: true
        revision: null
        override-generation-config: {temperature: 0.5}
        """
    )
    rest = (
        "--max-model-len 8000 --served-model-name a b --no-enable-prefix-caching "
        "--override-generation-config.temperature 0.5"
    )
    alone = serve(f"{rest} --port 1 --api-key old --enforce-eager", "serve from-file")
    assert serve(f"--config {config}", "serve") == alone
    own = "--port 2 --no-enforce-eager --api-key new"
    assert serve(f"{own} --config={config}") == serve(f"{rest} {own}")
    assert serve(f"--config {config} --model m", "serve").settings.engine.model == "m"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("api-key: [secret", "isn't valid YAML"),
        ("- secret", "'flag: value'"),
        ("prot: 1", "Did you mean --port?"),
        ("hf-overrides: &a {b: *a}", "can't be written as JSON"),
        ("seed: !!python/name:os.getpid", "isn't valid YAML"),
    ],
)
def test_a_bad_config_file_is_refused(serve, tmp_path, text, complaint):
    (config := tmp_path / "config.yaml").write_text(text)
    _, error = serve(f"--config {config}")
    assert complaint in error and "secret" not in error


def test_the_host_may_come_from_the_environment(serve, monkeypatch):
    monkeypatch.setenv("STATELINE_HOST", "::1")
    assert (serve("").http.host, serve("--host localhost").http.host) == ("::1", "localhost")


def test_a_programs_own_parser_takes_every_kind_of_flag():
    parser = EngineArgs.add_cli_args(ArgumentParser())
    parser.add_argument("--task", dest="own")

    def settings(flags):
        arguments = vars(EngineArgs.from_cli_args(parser.parse_args(flags.split())))
        return check_arguments(arguments.pop("model") or "m", arguments)

    theirs = "--trust-remote-code --max_model_len 2K -dcp 1 --moe-backend triton --task mine"
    assert settings(theirs) == check_arguments("m", {"max_model_len": 2048})
    with pytest.raises(UnsupportedArgumentError, match="decode_context_parallel_size"):
        settings("-dcp 2")
    assert "--max-model-len" in parser.format_help() and "moe-backend" not in parser.format_help()


def test_speculation_is_set_once():
    with pytest.raises(InvalidArgumentError, match="both set method"):
        check_arguments("m", {"spec_method": "mtp", "speculative_config": {"method": "ngram"}})
