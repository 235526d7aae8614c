"""Compares streaming over HTTP with the offline engine, and times the stall from a long prompt.

    python benchmarks/serving.py MODEL --tokenizer TOKENIZER

The model has random weights. Its tokenizer should cover its vocabulary, or some tokens will cost
nothing to detokenise.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import threading
from itertools import pairwise

import psutil
import uvloop

from stateline.tools.bench.serving import Load, measure, open_session, stream
from stateline.tools.bench.workloads import Lengths

STATELINE = [sys.executable, "-m", "stateline"]
REQUEST = Lengths(prompt=128, output=256)  # as in the offline workload decodeN


def offline(model: list[str], clients: int, repeats: int) -> float:
    flags = ["--workloads", f"decode{clients}", "--repeats", str(repeats), "--json"]
    report = json.loads(subprocess.check_output([*STATELINE, "bench", *model, *flags]))
    return report["workloads"][f"decode{clients}"]["output_tok_s"]


def wait_for_url(server: subprocess.Popen) -> str:
    for line in server.stderr:
        print(line, end="", file=sys.stderr)
        if found := re.search(r"Serving on (\S+)", line):
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            return found[1]
    raise SystemExit("The server didn't start.")


async def stall(url: str, streams: int, length: int) -> dict[str, float]:
    """Time the gaps in the other streams while one long prompt is computed."""
    prompt = random.Random(length).choices(range(10, 250), k=length)
    async with open_session() as session:
        others = [stream(session, url, "", prompt[:16], 400) for _ in range(streams)]
        running = asyncio.gather(*others)
        await asyncio.sleep(1.5)
        long = await stream(session, url, "", prompt, 1)
        timings = await running
    assert not any(timing.error for timing in [long, *timings])
    gaps = [
        1e3 * (late - early)
        for timing in timings
        for early, late in pairwise(timing.arrivals)
        if late > long.sent and early < long.arrivals[0]
    ]
    seconds = long.arrivals[0] - long.sent
    return {"prompt_s": seconds, "median_ms": statistics.median(gaps), "max_ms": max(gaps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long-prompts", type=int, nargs="*", default=[8192, 32000, 32001])
    given, engine_flags = parser.parse_known_args()
    model = [given.model, "--load-format", "dummy", *engine_flags]

    command = [*STATELINE, "serve", *model, "--tokenizer", given.tokenizer, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url, process, rates = wait_for_url(server), psutil.Process(server.pid), []
            uvloop.run(
                measure(url, None, None, Load([Lengths(128, 8)] * given.clients, 1e9, None, 0))
            )
            for seed in range(1, given.repeats + 1):
                process.cpu_percent()
                load = Load([REQUEST] * given.clients, float("inf"), None, seed)
                report = uvloop.run(measure(url, None, None, load))
                assert not report["failed"]
                print("HTTP", json.dumps(report), f"server CPU {process.cpu_percent()}%")
                rates.append(report["output_tok_s"])
            for length in given.long_prompts:
                print("Stall", length, uvloop.run(stall(url, given.clients, length)))
        finally:
            server.terminate()
            server.wait()
    streamed, direct = statistics.median(rates), offline(model, given.clients, given.repeats)
    print(f"Output tokens/s: {streamed:,.0f} streamed, {direct:,.0f} offline")
    print(f"Ratio: {streamed / direct:.1%}")


if __name__ == "__main__":
    main()
