"""Pausing, sleep and new weights while requests are open: in `AsyncLLM`, and over HTTP."""

import asyncio
import json
import re
from contextlib import aclosing
from functools import partial

import pytest
import torch

from stateline import (
    AsyncLLM,
    EngineDeadError,
    EngineUnavailableError,
    SamplingParams,
    WorkerCallError,
)
from tests.engine.parity import assert_logprobs_match, assert_matches_oracle
from tests.oracle import oracle_logprobs
from tests.rollouts.trainer import perturbed, tensors_of
from tests.server.forking import ForkedEngine, engines_from
from tests.server.running import ENDLESS, ENVIRONMENT, LONG, Server, rest_of

EXTENSION = "tests.rollouts.extension.Trainer"
PROMPT = {"prompt_token_ids": list(range(10, 50))}
ROUTES = ["/sleep", "/wake_up", "/pause", "/resume", "/collective_rpc"]


async def last_of(stream, first):
    return [first, *[output async for output in stream]][-1]


def generate(llm, max_tokens=1500):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0, logprobs=2)
    return llm.generate(PROMPT, params)


async def started(llm, max_tokens=1500):
    """Return the task of a request that has its first token."""
    first = await anext(stream := generate(llm, max_tokens))
    return asyncio.create_task(last_of(stream, first))


async def pause_in_each_mode(llm):
    for pause in llm.pause_generation, partial(llm.sleep, level=0):
        await (await started(llm, 1))
        request = await started(llm)
        await pause()
        result = await request
        assert result.outputs[0].finish_reason == "abort" and result.num_cached_tokens
        with pytest.raises(EngineUnavailableError, match="paused"):
            await started(llm)
        assert await llm.is_paused()
        await llm.resume_generation()

    request = await started(llm, 8)
    await llm.pause_generation(mode="wait")
    assert (await request).outputs[0].finish_reason == "length"
    await llm.resume_generation()

    await llm.pause_generation(mode="keep")
    waiting = asyncio.create_task(started(llm, 3))
    assert not (await asyncio.wait([waiting], timeout=0.1))[0]
    await llm.resume_generation()
    assert (await (await waiting)).finished and not await llm.is_paused()


async def change_weights_under_a_request(llm, old, new, sleeps):
    """Its later tokens must be as if the new weights had read all the earlier ones."""
    await anext(stream := generate(llm))
    if sleeps:
        await llm.sleep(level=2, mode="keep")
        with pytest.raises(EngineUnavailableError, match="asleep"):
            await started(llm)
        assert await llm.is_sleeping() and await llm.wake_up()
    await llm.collective_rpc("receive", args=[new / "model.safetensors"])
    for _ in range(6):  # two steps were in flight
        result = await anext(stream)
    await stream.aclose()

    (choice,), last_in_prompt = result.outputs, len(result.prompt_token_ids) - 1
    token_ids = result.prompt_token_ids + choice.token_ids
    before, after = (oracle_logprobs(folder, token_ids) for folder in (old, new))
    first_new = next(
        place
        for place, entries in enumerate(choice.logprobs, last_in_prompt)
        if any(abs(before[place, token] - it.logprob) > 1e-3 for token, it in entries.items())
    )
    assert_logprobs_match(torch.cat([before[:first_new], after[first_new:]]), result, choice)


async def reset_under_a_request(llm):
    async with aclosing(generate(llm)) as stream:
        await anext(stream)
        assert await llm.reset_prefix_cache(reset_running_requests=True) is True
        for _ in range(6):  # two steps were in flight
            result = await anext(stream)
    return result


async def fail_halfway(llm, method, *args):
    request = await started(llm)
    with pytest.raises(WorkerCallError, match=r"the trainer has gone|another machine"):
        await llm.collective_rpc(method, args=args)
    for refused in request, started(llm):
        with pytest.raises(EngineUnavailableError, match="failed halfway"):
            await refused
    await llm.collective_rpc("reload_weights")
    assert (await (await started(llm, 3))).finished


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_trainer_pauses_a_busy_engine_and_changes_its_weights(checkpoint, tmp_path, replicas):
    second = perturbed(first := checkpoint("bamba"), tmp_path)

    async def train(llm):
        await pause_in_each_mode(llm)
        await change_weights_under_a_request(llm, first, second, sleeps=False)
        await change_weights_under_a_request(llm, second, first, sleeps=True)
        result = await reset_under_a_request(llm)
        assert_matches_oracle(first, [result])
        await fail_halfway(llm, "receive", second / "model.safetensors", 2)
        if replicas > 1:
            await fail_halfway(llm, "receive_on_the_first", second / "model.safetensors")
        pairs = iter(tensors_of(second).items())
        assert await llm.collective_rpc("reload_weights", args=[pairs]) == [None] * replicas
        call = asyncio.create_task(llm.collective_rpc("wait", args=[60]))
        await asyncio.sleep(0.05)
        llm.shutdown()
        with pytest.raises(EngineDeadError):
            await call

    arguments = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True}
    arguments["data_parallel_size"] = replicas
    with engines_from(ForkedEngine):
        llm = AsyncLLM(first, enable_sleep_mode=True, worker_extension_cls=EXTENSION, **arguments)
    with llm:
        asyncio.run(train(llm))


def test_the_routes_are_off_by_default(server):
    assert {server.send(route, {})[0] for route in ROUTES} == {404}
    assert server.send("/is_sleeping")[0] == server.send("/is_paused")[0] == 404


def abort_prompts_before_they_are_scored(server):
    server.send("/pause?mode=keep", {})
    scoring = {"prompt": [1, 2, 3], "echo": True, "logprobs": 0}
    kinds = [{}, {"stream": True}, {"stream": True, "max_tokens": 0}]
    connections = [server.begin(scoring | kind) for kind in kinds]
    server.wait_for(running=0, waiting=3)
    server.send("/pause?mode=abort", {})
    for connection in connections:
        (choice,) = json.loads(re.search(rb"{.*}", rest_of(connection))[0])["choices"]
        assert choice["finish_reason"] == "abort"
        assert {len(each) for each in choice["logprobs"].values()} == {1}


@pytest.mark.slow
def test_the_routes_need_the_key_and_run_only_what_the_operator_gave(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "VLLM_SERVER_DEV_MODE", "1")
    new = perturbed(folder, tmp_path / "new")
    short = {"prompt": [1, 2, 3], "max_tokens": 2, "temperature": 0, "logprobs": 0}
    flags = ["--enable-sleep-mode", "--worker-extension-cls", EXTENSION, *LONG]
    with Server(tmp_path / "log", folder, *flags) as server:

        def first_logprob():
            (choice,) = server.send("/v1/completions", short)[1]["choices"]
            return pytest.approx(choice["logprobs"]["token_logprobs"][0], abs=1e-3)

        assert {server.send(route, {}, key="wrong")[0] for route in ROUTES} == {401}
        for route, body in [
            ("/sleep?level=3", {}),
            ("/pause?mode=later", {}),
            ("/wake_up?tags=graphs", {}),
            ("/collective_rpc", {}),
            ("/collective_rpc", {"method": "_private"}),
            ("/collective_rpc", {"method": "call_for_user"}),
            ("/collective_rpc", {"method": "reload_weights", "args": [[["a", [1.0]]]]}),
            ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "a/b"}}),
        ]:
            assert server.send(route, body)[0] == 400, (route, body)
        assert server.send("/collective_rpc", {"method": "give_a_tensor"})[0] == 500
        results = [{"text": "Hi 0 cpu", "tensor": None}]
        greeting = {"method": "describe", "args": ["Hi"]}
        assert server.send("/collective_rpc", greeting) == (200, {"results": results})
        assert first_logprob() == oracle_logprobs(folder, [1, 2, 3])[-1].max().item()

        chat = {"messages": [{"role": "user", "content": "Hi"}], "model": str(folder)}
        endless = {"max_tokens": 30_000, "ignore_eos": True, "model": str(folder)}
        completion = server.begin(ENDLESS)
        message = server.begin(chat | endless, path="/v1/messages")
        response = server.begin(endless | {"input": "Hi"}, path="/v1/responses")
        server.wait_for(running=3)
        assert server.send("/sleep?level=2", {}) == (200, {"status": "sleeping", "level": 2})
        replies = [
            json.loads(rest_of(it).partition(b"\r\n\r\n")[2])
            for it in (completion, message, response)
        ]
        assert replies[0]["choices"][0]["finish_reason"] == "abort"
        assert replies[1]["stop_reason"] == "pause_turn" and replies[2]["status"] == "incomplete"

        assert server.send("/is_sleeping")[1] == {"is_sleeping": True}
        status, body = server.send("/v1/completions", short | {"stream": True})
        assert status == 503 and "asleep" in body["error"]["message"]
        assert server.send("/health")[0] == 200
        assert server.send("/wake_up?tags=weights", {})[1]["status"] == "sleeping"
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(new)}}
        assert server.send("/collective_rpc", reload) == (200, {"results": [None]})
        assert server.send("/wake_up", {})[1]["status"] == "awake"
        assert first_logprob() == oracle_logprobs(new, [1, 2, 3])[-1].max().item()

        abort_prompts_before_they_are_scored(server)
        assert server.send("/pause", {})[0] == 200 and server.send("/is_paused")[1]["is_paused"]
        assert server.send("/v1/completions", short)[0] == 503
        assert server.send("/resume", {})[0] == server.send("/v1/completions", short)[0] == 200
        assert "Traceback" not in server.log.read_text()
