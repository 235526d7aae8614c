import asyncio
import json
import random
from collections import Counter

import psutil
import pytest

from tests.server.running import ENDLESS, KEY, LONG, Server

CLIENTS, ROUNDS, REQUESTS_A_ROUND = 256, 5, 1000
MALFORMED = [b"{", b'{"prompt": []}', b'{"prompt": [999]}', b'{"prompt": "a", "n": 0}']


async def one_request(session, number):
    draw = random.Random(number)
    if number % 10 == 0:
        async with session.post("/v1/completions", data=draw.choice(MALFORMED)) as response:
            assert response.status == 400
        return "malformed"
    if number % 10 == 1:

        async def listen():
            body = ENDLESS | {"stream": draw.random() < 0.5}
            async with session.post("/v1/completions", json=body) as response:
                await response.read()

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(listen(), draw.uniform(0, 3))
        return "left"

    tokens, n, text = draw.randint(1, 12), draw.choice([1, 1, 2]), "ab " * draw.randint(1, 20)
    path, body = draw.choice(
        [
            ("/v1/completions", {"prompt": text, "logprobs": 2, "echo": True}),
            ("/v1/completions", {"prompt": text, "structured_outputs": {"regex": "[a-z]{20}"}}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
        ]
    )
    body |= {"max_tokens": tokens, "n": n, "ignore_eos": True, "stream": draw.random() < 0.5}
    body["stream_options"] = {"include_usage": True}
    async with session.post(path, json=body) as response:
        assert response.status == 200
        reply = await response.read()
    last = reply.split(b"\n\n")[-3].removeprefix(b"data: ") if body["stream"] else reply
    assert json.loads(last)["usage"]["completion_tokens"] == tokens * n
    return "answered"


async def one_round(url, numbers, outcomes):
    import aiohttp

    async def client():
        async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {KEY}"}) as it:
            for number in numbers:
                outcomes.update([await one_request(it, number)])

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


@pytest.mark.slow
def test_a_soak_ends_with_every_page_free_and_memory_flat(folder, tmp_path):
    outcomes, sizes = Counter(), []
    flags = ["--max-num-seqs", 64, "--kv-cache-memory-bytes", 16 * 2**20, *LONG]
    with Server(tmp_path / "log", folder, *flags) as server:
        idle = server.engine.memory_info().rss >> 20
        processes = [psutil.Process(server.process.pid), server.engine]
        for first in range(0, ROUNDS * REQUESTS_A_ROUND, REQUESTS_A_ROUND):
            numbers = iter(range(first, first + REQUESTS_A_ROUND))
            asyncio.run(one_round(server.url, numbers, outcomes))
            server.wait_until_empty()
            sizes.append([process.memory_info().rss >> 20 for process in processes])
        log = server.log.read_text()
    print(f"MiB in the engine at first: {idle}. In the server and it after each round: {sizes}")
    assert outcomes == {"answered": 4000, "left": 500, "malformed": 500}
    assert "generated tokens/s" in log and "Traceback" not in log
    assert all(last <= 1.1 * warm for warm, last in zip(sizes[1], sizes[-1], strict=True))
