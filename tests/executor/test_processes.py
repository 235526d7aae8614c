"""Ranks as processes of this machine."""

import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest
import torch

from stateline import (
    LLM,
    EngineDeadError,
    InvalidArgumentError,
    SamplingParams,
    StructuredOutputsParams,
)
from stateline.config.engine import EngineConfig
from stateline.protocol.worker_messages import ModelRunnerOutput
from stateline.worker.worker import Worker
from tests.api.text_model import SMALL
from tests.checkpoints import edit_config
from tests.encoders import mllama_prompts
from tests.engine.parity import counters, ngrams
from tests.executor.ranks import GREEDY, assert_on_loopback, like, ranks_under, scores, start
from tests.internals import engine_of, submit
from tests.server.running import ENDLESS, ENVIRONMENT, LONG, Server, has_ended, rest_of, wait_until


@pytest.fixture(scope="module")
def alone(folder):
    return LLM(folder, **SMALL)


@pytest.fixture(scope="module")
def pair(folder):
    return start(folder, tensor_parallel_size=2)


def test_one_rank_runs_in_this_process(alone):
    assert type(engine_of(alone).executor.worker) is Worker


def test_two_ranks_answer_as_one_and_stay_on_loopback(alone, pair):
    llm, ranks = pair
    assert scores(llm) == like(scores(alone))
    assert len(ranks) == 2 and not torch.distributed.is_initialized()
    assert_on_loopback(ranks)
    assert Path(ranks[0].cmdline()[-1]).stat().st_mode & 0o077 == 0


def test_masks_and_seeds_reach_the_ranks(alone, pair):
    digits = StructuredOutputsParams(regex="[0-9]{6}")
    params = SamplingParams(seed=3, logprobs=0, logit_bias={7: 1.0}, structured_outputs=digits)
    assert scores(pair[0], params=params) == like(scores(alone, params=params))


@pytest.mark.slow
def test_drafts_reach_the_grammar_from_the_first_stage(alone, folder):
    llm, _ = start(folder, pipeline_parallel_size=2, speculative_config=ngrams())
    repeats = StructuredOutputsParams(regex="(ab|cd){6}")
    params = SamplingParams(seed=3, logprobs=0, structured_outputs=repeats)
    assert scores(llm, params=params) == like(scores(alone, params=params))
    assert counters(llm)["spec_decode_num_accepted_tokens"]


def test_a_value_that_cant_cross_is_refused(alone, pair):
    with pytest.raises(InvalidArgumentError, match="64 bits"):
        pair[0].generate("One", SamplingParams(max_tokens=2**70))
    assert scores(pair[0]) == like(scores(alone))


@pytest.mark.parametrize("method", ["send", "receive"])
@pytest.mark.parametrize("done", [False, True], ids=["before", "after"])
def test_ctrl_c_leaves_the_ranks_in_step(alone, pair, monkeypatch, method, done):
    llm, ranks = pair
    sockets = engine_of(llm).executor._sockets
    original, calls = getattr(sockets, method), itertools.count()

    def interrupted(argument):
        if next(calls) != 3:
            return original(argument)
        if done:
            original(argument)
        raise KeyboardInterrupt

    monkeypatch.setattr(sockets, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        scores(llm)
    assert scores(llm, ["Other"]) == like(scores(alone, ["Other"]))
    assert all(os.getpgid(rank.pid) != os.getpgrp() for rank in ranks)  # a terminal spares them


def test_calls_return_while_the_ranks_stand_still(alone, pair):
    llm, ranks = pair
    engine, futures = engine_of(llm), []
    submit(llm, ["One"], GREEDY)
    for rank in ranks:
        rank.suspend()
    try:
        for _ in range(4):
            engine.executor.execute_model(engine.scheduler.schedule())
            futures.append(engine.executor.sample_tokens(None))
    finally:
        for rank in ranks:
            rank.resume()
    updates = [
        new for each in futures for new in engine.scheduler.update_from_output(each.result())
    ]
    engine.reset()
    expected = alone.generate("One", GREEDY)[0].outputs[0].token_ids[:4]
    assert [token for update in updates for token in update.token_ids] == list(expected)


def test_a_method_is_called_on_every_rank(alone, pair):
    for llm, ranks in ((alone, 1), (pair[0], 2)):
        executor = engine_of(llm).executor
        assert executor.collective_rpc("__getattribute__", ["pages"]) == [executor.pages] * ranks
    assert executor.collective_rpc("__getattribute__", ["pages"], reply_rank=1) == [executor.pages]


def test_a_rank_goes_on_while_a_result_is_on_its_way():
    from stateline.executor import rank_messages as messages
    from stateline.executor.rank import ReportSender

    sent, finished = SimpleQueue(), threading.Event()
    sender = ReportSender(0, SimpleNamespace(send=sent.put), None)
    for call_id in range(3):
        sender.put(
            (call_id, SimpleNamespace(result=lambda: finished.wait() and ModelRunnerOutput({})))
        )
    assert sent.empty()
    finished.set()
    assert [messages.unpack_report(sent.get(timeout=60)).call_id for _ in range(3)] == [0, 1, 2]


def test_a_hung_rank_fails_the_call_and_leaves_no_process(folder, monkeypatch):
    monkeypatch.setenv("STATELINE_STEP_TIMEOUT", "0.5")
    llm, ranks = start(folder, distributed_executor_backend="mp")
    ranks[0].suspend()
    with pytest.raises(EngineDeadError, match=r"hangs.* 0\.5 seconds.*STATELINE_STEP_TIMEOUT"):
        scores(llm)
    assert not ranks[0].is_running()


def test_a_killed_rank_fails_every_call_and_leaves_no_process(folder, caplog, capfd):
    with caplog.at_level(logging.INFO, "stateline"):
        llm, ranks = start(folder, tensor_parallel_size=2)
    assert caplog.text.count("BambaForCausalLM on cpu") == 1
    printed = capfd.readouterr()
    assert printed.err.count("Loading weights") == 1 and not printed.out
    sockets = Path(ranks[0].cmdline()[-1])

    ranks[0].suspend()
    threading.Timer(0.2, ranks[1].kill).start()
    for _ in range(2):
        with pytest.raises(EngineDeadError, match="Rank 1 was ended by signal 9"):
            scores(llm)
    assert not any(rank.is_running() for rank in ranks) and not sockets.exists()


def test_a_ranks_refusal_is_the_engines_own(folder, capfd):
    before = ranks_under(psutil.Process())
    errors = []
    for backend in ("uni", "mp"):
        with pytest.raises(InvalidArgumentError) as error:
            start(folder, distributed_executor_backend=backend, max_model_len=10**6)
        errors.append(str(error.value))
    assert errors[0] == errors[1] and "Traceback" not in capfd.readouterr().err
    assert ranks_under(psutil.Process()) == before


def test_what_cant_work_is_refused_before_any_rank_starts(folder, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(InvalidArgumentError, match="'uni' runs one worker"):
        start(folder, tensor_parallel_size=2, distributed_executor_backend="uni")
    with pytest.raises(InvalidArgumentError, match="The sizes that can are 1, 2, 4;"):
        start(folder, tensor_parallel_size=80)
    with pytest.raises(InvalidArgumentError, match="each stage needs one"):
        start(folder, pipeline_parallel_size=80)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(InvalidArgumentError, match="need 4 GPUs, but this machine shows 3"):
        start(folder, tensor_parallel_size=2, pipeline_parallel_size=2, device="auto")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InvalidArgumentError, match=r"pip install ray\."):
        start(folder, distributed_executor_backend="ray")
    monkeypatch.setenv("STATELINE_STEP_TIMEOUT", "soon")
    with pytest.raises(InvalidArgumentError, match="STATELINE_STEP_TIMEOUT must be a number"):
        start(folder, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("gpus", "shared", "expected"), [(0, "", [None] * 2), (4, "", [0, 1]), (1, "1", [0, 0])]
)
def test_ranks_divide_the_machine(monkeypatch, gpus, shared, expected):
    from stateline.executor.rank_launcher import LocalLauncher

    monkeypatch.setenv("STATELINE_SHARE_GPU", shared)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    resources = LocalLauncher(EngineConfig("any", pipeline_parallel_size=2)).resources
    assert [(own.gpu, own.threads) for own in resources] == [(gpu, 3) for gpu in expected]


def test_every_rank_is_killed_before_any_is_waited_for(monkeypatch):
    from stateline.executor.rank_launcher import LocalLauncher

    events = []
    process = SimpleNamespace(
        wait=lambda: 0,
        kill=lambda: events.append("kill"),
        communicate=lambda: events.append("wait"),
    )
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: process)
    machine = LocalLauncher(EngineConfig("any", pipeline_parallel_size=3, device="cpu"))
    for rank in range(3):
        machine.start(rank, [], {})
    machine.release()
    assert events[:3] == ["kill"] * 3 and events.count("wait") == 3


@pytest.mark.slow
def test_llms_live_side_by_side_and_a_dropped_one_ends_its_ranks(folder, alone, pair):
    other, ranks = start(folder, tensor_parallel_size=2)
    assert scores(other) == like(scores(pair[0]))
    sockets = Path(ranks[0].cmdline()[-1])
    del other
    assert not any(rank.is_running() for rank in ranks) and not sockets.exists()
    assert scores(pair[0]) == like(scores(alone))


@pytest.mark.slow
def test_relative_paths_hold_for_a_rank_that_starts_elsewhere(folder, alone, monkeypatch):
    """As one does in a Ray cluster."""
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, cwd=folder))
    draft = {"model": f"./{folder.name}", "num_speculative_tokens": 2}
    llm, _ = start(folder, distributed_executor_backend="mp", speculative_config=draft)
    assert scores(llm) == like(scores(alone))


@pytest.mark.slow
def test_images_reach_the_ranks(checkpoint):
    model, prompts = checkpoint("mllama"), mllama_prompts(9, 20)
    llms = [start(model, skip_tokenizer_init=True, tensor_parallel_size=n)[0] for n in (1, 2)]
    assert scores(llms[1], prompts) == like(scores(llms[0], prompts))


UNGUARDED = """
import os, sys, stateline
print("imported", flush=True)
stateline.register_model("Mine", "mine:build")
llm = stateline.LLM(sys.argv[1], tensor_parallel_size=2, skip_tokenizer_init=True, device="cpu")
llm.generate({"prompt_token_ids": [1]})
if not os.fork():  # like a pool's worker, it holds the script's pipes and may outlive it
    os.read(0, 1)
    os._exit(0)
print("generated", flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed", [True, False])
def test_a_script_with_a_plugin_takes_its_ranks_with_it(folder, tmp_path, killed):
    model = edit_config(shutil.copytree(folder, tmp_path / "model"), architectures=["Mine"])
    (tmp_path / "mine.py").write_text("from stateline.models.bamba import build")
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "script.py", model]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(command, env=ENVIRONMENT, text=True, **pipes) as script:
        assert [script.stdout.readline() for _ in range(2)] == ["imported\n", "generated\n"]
        ranks = ranks_under(psutil.Process(script.pid))
        sockets = Path(ranks[0].cmdline()[-1])
        if killed:
            script.kill()
        else:
            script.stdin.close()
        wait_until(lambda: all(map(has_ended, ranks)) and not sockets.exists(), 30)
    assert script.returncode == (-signal.SIGKILL if killed else 0)


@pytest.mark.slow
@pytest.mark.parametrize("busy", [True, False])
def test_a_killed_rank_ends_the_server(folder, tmp_path, busy):
    with Server(tmp_path / "log", folder, "-tp", 2, *LONG) as server:
        ranks = ranks_under(server.engine)
        if busy:
            request = server.begin(ENDLESS)
            server.wait_for(running=1)
        ranks[1].kill()
        if busy:
            reply = rest_of(request)
            assert reply.startswith(b"HTTP/1.1 503") and b"Rank 1 was ended by signal 9" in reply
        assert server.process.wait(60) == 1
    log = server.log.read_text()
    assert "ERROR Rank 1 was ended by signal 9" in log and "Traceback" not in log
    assert all(map(has_ended, [server.engine, *ranks]))


@pytest.mark.slow
def test_a_server_with_ranks_drains_when_all_are_signalled(folder, tmp_path):
    with Server(tmp_path / "log", folder, "-tp", 2, *LONG) as server:
        ranks = ranks_under(server.engine)
        request = server.begin(ENDLESS | {"max_tokens": 200, "stream": True})
        request.recv(1)
        for process in (*ranks, server.engine, server.process):
            process.terminate()
        assert b'"finish_reason":"length"' in rest_of(request)
        assert server.process.wait(60) == 0
    assert all(map(has_ended, [server.engine, *ranks]))


def test_a_temporary_folder_too_long_for_sockets_is_named(checkpoint, tmp_path, monkeypatch):
    model, long = checkpoint("bamba"), tmp_path / ("x" * 100)
    long.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    with pytest.raises(InvalidArgumentError, match="TMPDIR"):
        LLM(model, device="cpu", skip_tokenizer_init=True, tensor_parallel_size=2)
    assert not any(long.iterdir())
