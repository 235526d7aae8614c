"""Two real replicas behind one port, and behind `AsyncLLM`."""

import asyncio
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import pytest
import torch

from stateline import (
    AsyncLLM,
    EngineDeadError,
    GenerationError,
    InvalidArgumentError,
    SamplingParams,
)
from stateline.config.arguments import check_arguments
from stateline.config.engine import EngineConfig
from stateline.executor import rank_launcher, replica_share
from tests.api.text_model import SMALL
from tests.engine.parity import assert_matches_oracle, scored
from tests.executor.ranks import ranks_under
from tests.server.forking import ForkedCommand, ForkedEngine, engines_from
from tests.server.running import ENDLESS, LONG, ForkedServer, has_ended, wait_until

slow = pytest.mark.slow
UNENDING = SamplingParams(max_tokens=400, ignore_eos=True, temperature=0)


def two_replicas(tmp_path, folder, *flags):
    return ForkedServer(tmp_path / "log", folder, "-dp", 2, "--served-model-name", "tiny", *flags)


def complete(server, rank, prompt, **more):
    headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
    return server.client.completions.create(
        model="tiny", prompt=prompt, extra_headers=headers, extra_body={"ignore_eos": True}, **more
    )


def cached_tokens(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def by_replica(server, name, label=""):
    pattern = rf'^{name}{{engine="(\d)".*{label}.*}} (\S+)$'
    found = dict(re.findall(pattern, server.send("/metrics")[1], re.MULTILINE))
    return [float(found[rank]) for rank in "01"]


def test_routing_resetting_and_dying(folder, tmp_path):
    import openai

    with two_replicas(tmp_path, folder, *LONG, "--api-server-count", 1) as server:
        assert "2 replicas each hold the whole model, and share no" in server.log.read_text()
        prompts = [[first, *range(40)] for first in range(2)]
        for expected in (0, 40):
            replies = [complete(server, None, prompt, max_tokens=1) for prompt in prompts]
            assert list(map(cached_tokens, replies)) == [expected] * 2
        # They went to different replicas, and the reset reaches both.
        assert cached_tokens(complete(server, 0, prompts[1], max_tokens=1)) == 0
        assert server.send("/reset_prefix_cache", b"")[0] == 200
        for rank in range(2):
            assert cached_tokens(complete(server, rank, prompts[1], max_tokens=1)) == 0
        for bad in (2, -1, "one", "9" * 5000):
            with pytest.raises(openai.BadRequestError, match="X-data-parallel-rank must be"):
                complete(server, bad, [1])

        doomed = complete(server, 0, [1], max_tokens=ENDLESS["max_tokens"], stream=True)
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        spared = complete(server, 1, [1], max_tokens=40, **usage)
        server.engines[1].suspend()  # so that its request is open throughout
        server.engines[0].kill()
        with pytest.raises(openai.APIError, match="Replica 0 has died"):
            list(doomed)
        server.engines[1].resume()
        assert list(spared)[-1].usage.completion_tokens == 40
        assert server.send("/health")[0] == 200
        for rank in (None, 0):
            assert complete(server, rank, prompts[0], max_tokens=2).usage.completion_tokens == 2
        server.wait_until_empty()
        assert by_replica(server, "stateline:replica_up") == [0, 1]
        assert by_replica(server, "vllm:request_success_total", "error") == [1, 0]
        assert by_replica(server, "vllm:prefix_cache_hits_total")[0] == 40
        assert by_replica(server, "vllm:generation_tokens_total")[1] == 3 + 40 + 2 * 2

        server.engines[1].kill()
        assert server.process.wait(60) == 1
    log = server.log.read_text()
    assert "Replica 0 has died, and 1 of 2 go on" in log and "Traceback" not in log


@slow
@pytest.mark.parametrize("clients", [1, 24])
def test_chats_hit_their_prefixes_and_load_is_even(folder, tmp_path, clients):
    """Run it with -s for the figures."""

    def chat(number):
        rng, hits, length = Random(number), [], None
        messages = [{"role": "system", "content": "Answer briefly, and be kind. " * 4}]
        for _ in range(4):
            question = "".join(rng.choices("abcdefgh ", k=rng.randint(20, 60)))
            messages.append({"role": "user", "content": f"{number}: {question}"})
            reply = server.client.chat.completions.create(
                model="tiny", messages=messages, max_tokens=rng.randint(4, 24)
            )
            if length:  # all of the last prompt, less the template's opening of an answer
                hits.append(cached_tokens(reply) >= length - 16)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            length = reply.usage.prompt_tokens
        return hits

    with two_replicas(tmp_path, folder, *LONG) as server, ThreadPoolExecutor(clients) as pool:
        hits = [hit for hits in pool.map(chat, range(48)) for hit in hits]
        served = partial(by_replica, server, "vllm:e2e_request_latency_seconds_count")
        wait_until(lambda: sum(served()) == 48 * 4)  # the other frontend's counts come late
        fewer, more = sorted(served())
    print(f"{sum(hits)} of {len(hits)} returns hit; the replicas served {fewer:g} and {more:g}")
    assert sum(hits) >= 0.9 * len(hits) and fewer >= 0.8 * more


@slow
def test_a_replica_that_loses_a_rank_ends_alone(folder, tmp_path):
    with two_replicas(tmp_path, folder, "-tp", 2) as server:
        ranks = ranks_under(server.engines[1])
        ranks[0].kill()
        wait_until(lambda: all(map(has_ended, [*ranks, server.engines[1]])))
        assert complete(server, 1, [1], max_tokens=2).usage.completion_tokens == 2
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert "1 of 2 go on. Rank 0 was ended by signal 9" in server.log.read_text()


@slow
def test_async_llm_with_a_replica_that_stops(folder, monkeypatch):
    async def tokens(llm, params, rank):
        results = [it async for it in llm.generate([1, 2], params, data_parallel_rank=rank)]
        return results[-1].outputs[0].token_ids

    async def main(llm):
        unseeded, seeded = (SamplingParams(ignore_eos=True, seed=seed) for seed in (None, 1))
        assert await tokens(llm, unseeded, 0) != await tokens(llm, unseeded, 1)
        assert await tokens(llm, seeded, 0) == await tokens(llm, seeded, 1)
        with pytest.raises(InvalidArgumentError, match="data_parallel_rank must be at most 1"):
            await tokens(llm, seeded, 2)
        engines[1].send_signal(signal.SIGSTOP)
        both = (tokens(llm, seeded, rank) for rank in range(2))
        answered, failed = await asyncio.gather(*both, return_exceptions=True)
        assert len(answered) == 16 and isinstance(failed, GenerationError)
        await llm.check_health()
        engines[0].kill()
        with pytest.raises(EngineDeadError):
            await tokens(llm, UNENDING, None)

    def start(*arguments, **options):
        engines.append(ForkedEngine(*arguments, **options))
        return engines[-1]

    engines = []
    monkeypatch.setattr("stateline.engine.client.multiprocess.SILENT_SECONDS", 5)
    with engines_from(start), AsyncLLM(folder, data_parallel_size=2, seed=0, **SMALL) as llm:
        asyncio.run(main(llm))


@slow
def test_a_batch_file(folder, tmp_path):
    body = {"prompt": "Hi", "max_tokens": 3}
    rows = ({"custom_id": str(it), "url": "/v1/completions", "body": body} for it in range(20))
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    command = ForkedCommand(["run-batch", folder, *files, "-dp", 2], tmp_path / "log")
    assert command.wait(120) == 0
    assert "20 line(s): 0 answered before, 0 failed" in (tmp_path / "log").read_text()


@slow
def test_a_replica_that_cannot_start_is_named_and_ends_the_rest(folder):
    def start(*arguments, **options):
        engines.append(ForkedEngine(*arguments, **options))
        if len(engines) == 2:
            engines[1].kill()
        return engines[-1]

    engines = []
    with engines_from(start), pytest.raises(EngineDeadError, match="Replica 1 can't start"):
        AsyncLLM(folder, data_parallel_size=2, **SMALL)
    assert [engine.poll() for engine in engines] == [0, -signal.SIGKILL]


def test_replicas_take_their_own_gpus(monkeypatch):
    """These GPUs exist only in torch's count."""
    taken, cuda = [], torch.cuda
    monkeypatch.setattr(cuda, "device_count", lambda: 4)
    monkeypatch.setattr(cuda, "set_device", taken.append)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    second = {"data_parallel_size": 2, "data_parallel_rank": 1}
    on_ray = EngineConfig("any", distributed_executor_backend="ray", **second)
    assert replica_share.take_share(on_ray).distributed_executor_backend == "auto"
    assert taken == [1]
    launcher = rank_launcher.LocalLauncher(EngineConfig("any", tensor_parallel_size=2, **second))
    assert [own.gpu for own in launcher.resources] == [2, 3]
    with pytest.raises(InvalidArgumentError, match=r"data_parallel_size=2, .* need 6 GPUs, but"):
        replica_share.take_share(EngineConfig("any", pipeline_parallel_size=3, **second))


@pytest.mark.gpu
def test_two_replicas_on_gpus_or_sharing_a_card(folder, monkeypatch):
    async def answer(llm, rank):
        results = llm.generate([1, 2, 3], scored(8), data_parallel_rank=rank)
        return [result async for result in results][-1]

    async def both(llm):
        return await asyncio.gather(answer(llm, 0), answer(llm, 1))

    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("STATELINE_SHARE_GPU", "1")
    arguments = SMALL | {"device": "cuda", "dtype": "float32", "kv_cache_memory_bytes": 2**26}
    with AsyncLLM(folder, data_parallel_size=2, **arguments) as llm:
        assert llm.facts.uses_graphs
        assert_matches_oracle(folder, asyncio.run(both(llm)))


def test_vllms_flags_for_where_replicas_run():
    def backend(**arguments):
        settings = check_arguments("any", {"data_parallel_size": 4, **arguments})
        return settings.engine.distributed_executor_backend

    assert backend(data_parallel_size_local=4, data_parallel_backend="mp") == "auto"
    assert backend(data_parallel_size_local=2, data_parallel_backend="ray") == "ray"
    with pytest.raises(InvalidArgumentError, match="one command starts every replica"):
        backend(data_parallel_size_local=2)
