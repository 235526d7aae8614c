"""Loads a running server with streamed completions, and times them as its clients see them."""

import asyncio
import random
import time
import uuid
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec
import numpy as np

from stateline.entrypoints.server.http.open_files import allow_many_connections
from stateline.errors import StatelineError
from stateline.tools.bench.workloads import Lengths

PERCENTILES = (50, 90, 99)
_TOKEN_IDS = range(10, 250)  # inside every vocabulary


@dataclass
class Timing:
    """When one request was sent, and when each of its chunks arrived."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that hold tokens
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Load:
    """The requests to send, and how fast."""

    requests: list[Lengths]
    rate: float  # a second, on average, at random moments; infinity sends all at once
    concurrency: int | None
    seed: int


async def measure(
    base_url: str, model: str | None, api_key: str | None, load: Load
) -> dict[str, Any]:
    allow_many_connections()
    salt = uuid.uuid4().hex  # or a second run would find its prompts in the cache
    draw = random.Random(load.seed)
    prompts = [draw.choices(_TOKEN_IDS, k=lengths.prompt) for lengths in load.requests]
    slots = asyncio.Semaphore(load.concurrency or len(prompts))
    base_url = base_url.rstrip("/").removesuffix("/v1")
    async with open_session(api_key) as session:
        name = model or await _first_model(session, base_url)

        async def send(prompt: list[int], output: int, delay: float) -> Timing:
            await asyncio.sleep(delay)
            async with slots:
                return await stream(session, base_url, name, prompt, output, salt)

        delays = np.cumsum([0] + [draw.expovariate(load.rate) for _ in prompts[1:]]).tolist()
        outputs = [lengths.output for lengths in load.requests]
        started = time.perf_counter()
        timings = await asyncio.gather(*map(send, prompts, outputs, delays))
        return summarise(timings, time.perf_counter() - started)


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def stream(
    session: aiohttp.ClientSession,
    base_url: str,
    model: str,
    prompt: list[int],
    output: int,
    cache_salt: str | None = None,
) -> Timing:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": output,
        "temperature": 0,
        "ignore_eos": True,
        "cache_salt": cache_salt,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    timing = Timing(time.perf_counter())
    try:
        async with session.post(f"{base_url}/v1/completions", json=body) as response:
            if response.status != 200:
                timing.error = f"status {response.status}, {(await response.text())[:300]!r}"
                return timing
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = msgspec.json.decode(line[6:])
                    if chunk.get("choices"):
                        timing.arrivals.append(time.perf_counter())
                    timing.usage = chunk.get("usage") or timing.usage
    except (aiohttp.ClientError, msgspec.DecodeError) as error:
        timing.error = repr(error)
    if not timing.error and timing.usage.get("completion_tokens") != output:
        timing.error = f"the stream ended before its {output} tokens"
    return timing


def summarise(timings: list[Timing], seconds: float) -> dict[str, Any]:
    good = [timing for timing in timings if not timing.error]
    if not good:
        raise StatelineError(f"Every request failed, the first with {timings[0].error}.")
    latencies = {
        "ttft_ms": [each.arrivals[0] - each.sent for each in good],
        "itl_ms": [late - early for each in good for early, late in pairwise(each.arrivals)],
        "tpot_ms": [
            (each.arrivals[-1] - each.arrivals[0]) / (each.usage["completion_tokens"] - 1)
            for each in good
            if each.usage["completion_tokens"] > 1
        ],
        "e2e_ms": [each.arrivals[-1] - each.sent for each in good],
    }
    return {
        "completed": len(good),
        "failed": len(timings) - len(good),
        "first_error": next((timing.error for timing in timings if timing.error), None),
        "seconds": seconds,
        "requests_s": len(good) / seconds,
        "input_tok_s": sum(each.usage["prompt_tokens"] for each in good) / seconds,
        "output_tok_s": sum(each.usage["completion_tokens"] for each in good) / seconds,
        "latencies": {name: _spread(values) for name, values in latencies.items() if values},
    }


def _spread(seconds: list[float]) -> dict[str, float]:
    values = 1e3 * np.array(seconds)
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES}
    return {"mean": float(values.mean()), **percentiles, "max": float(values.max())}


async def _first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    try:
        async with session.get(f"{base_url}/v1/models", raise_for_status=True) as response:
            return (await response.json())["data"][0]["id"]
    except aiohttp.ClientError as error:
        raise StatelineError(
            f"Can't list the models at {base_url}: {error}. Check --base-url and --api-key."
        ) from None
