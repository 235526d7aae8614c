"""Streams from stub replicas through one port, to find what the frontends can carry.

    python benchmarks/replicas.py

It needs no GPU and no model. By default 4 replicas each step 256 sequences every 20 ms, and so
offer 51,200 tokens a second. Each client sends its next request when its last has ended. Tokens
are counted as the clients receive them. Other flags, such as --api-server-count, go to
`stateline serve`.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from string import ascii_lowercase
from urllib.parse import urlsplit

import numpy as np
import psutil
import uvloop
from serving import wait_for_url
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stateline.entrypoints.server.http.open_files import allow_many_connections

PROMPT_TOKENS, OUTPUT_TOKENS = 128, range(128, 385)  # 256 on average, so that ends are spread out
# Each token is a space, a Q and some letters. Nothing else in a stream has " Q".
WORDS = ["Q" + "".join(letters) for letters in product(ascii_lowercase, repeat=3)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SERVE_STUBS = """
import sys
from stateline import cli
from stateline.engine.client import multiprocess
multiprocess.ENGINE_MODULE = "stub_engine"
cli.main(sys.argv[1:])
"""


@dataclass
class Received:
    """What some clients got while the clock ran."""

    tokens: int = 0
    chunks: int = 0
    requests: int = 0
    gaps: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)


def write_stub_model(folder: Path, step_seconds: float) -> None:
    """Write a byte-level tokenizer in which each word is a token, and the stubs' settings."""
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "<|im_start|>", "<|im_end|>"]
    words = range(len(tokens), len(tokens) + len(WORDS))
    ids = {token: index for index, token in enumerate([*tokens, *(f"Ġ{it}" for it in WORDS)])}
    tokenizer = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[-2:])
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in {
        "config": {"model_type": "llama"},
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
        "stub": {"words": [words.start, words.stop], "step_seconds": step_seconds},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def http_request(api: str, tokens: int) -> bytes:
    text = " " + " ".join(random.choices(WORDS, k=PROMPT_TOKENS))
    path, prompt = "completions", {"prompt": text}
    if api == "chat":
        path, prompt = "chat/completions", {"messages": [{"role": "user", "content": text}]}
    body = json.dumps(prompt | {"max_tokens": tokens, "stream": True})
    head = f"POST /v1/{path} HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


async def client(url: str, api: str, start: float, end: float, received: Received) -> None:
    """Read the socket itself: an HTTP library would cost more than the server does."""
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
    wanted = random.randint(1, OUTPUT_TOKENS.stop)  # as if it were in the middle of a request
    while (last := time.monotonic()) < end:
        writer.write(http_request(api, wanted))
        reply = bytearray()
        while not reply.endswith(b"\r\n0\r\n\r\n"):
            data, now = await reader.read(2**16), time.monotonic()
            if now > end:
                writer.close()
                return
            assert data and (reply or data.startswith(b"HTTP/1.1 200")), data
            if now > start:
                received.tokens += data.count(b" Q")
                received.chunks += data.count(b"data: {")
                (received.gaps if reply else received.first_tokens).append(now - last)
            reply += data
            last = now
        assert reply.count(b" Q") == wanted, reply[-500:]
        received.requests += last > start
        wanted = random.choice(OUTPUT_TOKENS)


def run_clients(count: int, **options) -> Received:
    async def all_clients() -> None:
        await asyncio.gather(*(client(**options, received=received) for _ in range(count)))

    received = Received()
    uvloop.run(all_clients())
    return received


def cpu_seconds(server: psutil.Process) -> np.ndarray:
    """Return each frontend process's user and system time. They all have one command line."""
    frontends = [server, *(it for it in server.children() if it.cmdline() == server.cmdline())]
    return np.array([it.cpu_times()[:2] for it in sorted(frontends, key=lambda it: it.pid)])


def measure(url: str, server: psutil.Process, api: str, given: argparse.Namespace) -> dict:
    start = time.monotonic() + given.warm_up
    clients = partial(run_clients, url=url, api=api, start=start, end=start + given.seconds)
    shares = map(len, np.array_split(range(given.replicas * given.streams), given.client_processes))
    with ProcessPoolExecutor(given.client_processes) as pool:
        running = pool.map(clients, shares)
        time.sleep(start - time.monotonic())
        before = cpu_seconds(server)
        time.sleep(given.seconds)
        used = cpu_seconds(server) - before
        parts = list(running)
    tokens = sum(part.tokens for part in parts)
    gaps = 1e3 * np.concatenate([part.gaps for part in parts])
    first_tokens = 1e3 * np.concatenate([part.first_tokens for part in parts])
    return {
        "api": api,
        "offered_tok_s": round(1e3 * given.replicas * given.streams / given.step_ms),
        "output_tok_s": round(tokens / given.seconds),
        "requests_s": round(sum(part.requests for part in parts) / given.seconds, 1),
        "tokens_in_a_chunk": round(tokens / sum(part.chunks for part in parts), 2),
        "frontend_cores": (used.sum(1) / given.seconds).round(2).tolist(),
        "frontend_us_per_token": round(1e6 * used.sum() / tokens, 1),
        "of_which_system": round(1e6 * used[:, 1].sum() / tokens, 1),
        "gap_ms_p50_p99": np.percentile(gaps, [50, 99]).round(1).tolist(),
        "ttft_ms_p50_p99": np.percentile(first_tokens, [50, 99]).round(1).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--streams", type=int, default=256, help="for each replica")
    parser.add_argument("--step-ms", type=float, default=20)
    parser.add_argument("--apis", nargs="+", default=["completions", "chat"])
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--warm-up", type=float, default=8)
    parser.add_argument("--client-processes", type=int, default=4)
    given, server_flags = parser.parse_known_args()

    allow_many_connections()
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))  # which has stub_engine.py
    with tempfile.TemporaryDirectory() as folder:
        write_stub_model(Path(folder), given.step_ms / 1e3)
        flags = [folder, "--port", "0", "--device", "cpu", "-dp", str(given.replicas)]
        with subprocess.Popen(
            [sys.executable, "-c", SERVE_STUBS, "serve", *flags, *server_flags],
            env=os.environ | {"PYTHONPATH": search_path},
            stderr=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                url = wait_for_url(server)
                for api in given.apis:
                    report = measure(url, psutil.Process(server.pid), api, given)
                    print(json.dumps(report), flush=True)
            finally:
                server.terminate()
                server.wait()


if __name__ == "__main__":
    main()
