"""Measures the CPU time that one turn of a long agent conversation costs the server, in each API.

    python benchmarks/agent_turns.py TOKENIZER --chat-template TEMPLATE.jinja

The agent reads this project's source, a few lines a call. The model is a random Mamba-2 with one
narrow layer, so that its work is next to nothing, and both processes can be counted whole.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psutil
from serving import STATELINE, wait_for_url

CONFIG = {
    "architectures": ["Mamba2ForCausalLM"],
    "model_type": "mamba2",
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "num_heads": 2,
    "head_dim": 16,
    "state_size": 16,
    "n_groups": 1,
}
SYSTEM, TASK = "You are a coding agent. Read before you write. " * 200, "Find the bug."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"name": f"read_{at}", "description": "Reads a file's lines. " * 20} for at in range(20)]
THOUGHT, ARGUMENTS = "That wasn't it, so I should read on.", {"path": "src/stateline"}
RESULT_CHARACTERS, OUTPUT_TOKENS = 1500, 8


def chat(results: list[str]) -> dict:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    for at, result in enumerate(results):
        function = {"name": "read_0", "arguments": json.dumps(ARGUMENTS)}
        call = {"id": str(at), "type": "function", "function": function}
        messages.append({"role": "assistant", "reasoning": THOUGHT, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(at), "content": result})
    tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in TOOLS]
    return {"messages": messages, "tools": tools, "max_tokens": OUTPUT_TOKENS}


def responses(results: list[str]) -> dict:
    items = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    for at, result in enumerate(results):
        call = {"call_id": str(at), "name": "read_0", "arguments": json.dumps(ARGUMENTS)}
        items += [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": str(at), "output": result},
        ]
    tools = [{"type": "function", **tool, "parameters": SCHEMA} for tool in TOOLS]
    return {"input": items, "tools": tools, "max_output_tokens": OUTPUT_TOKENS}


def messages(results: list[str]) -> dict:
    turns = [{"role": "user", "content": TASK}]
    for at, result in enumerate(results):
        thought = {"type": "thinking", "thinking": THOUGHT}
        call = {"type": "tool_use", "id": str(at), "name": "read_0", "input": ARGUMENTS}
        answer = {"type": "tool_result", "tool_use_id": str(at), "content": result}
        turns.append({"role": "assistant", "content": [thought, call]})
        turns.append({"role": "user", "content": [answer]})
    tools = [tool | {"input_schema": SCHEMA} for tool in TOOLS]
    return {"system": SYSTEM, "messages": turns, "tools": tools, "max_tokens": OUTPUT_TOKENS}


APIS = {"chat/completions": chat, "responses": responses, "messages": messages}


def post(url: str, body: dict) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, json.dumps(body).encode()) as response:
        return response.read()


def source_lines() -> list[str]:
    files = sorted((Path(__file__).parents[1] / "src").rglob("*.py"))
    text = "".join(file.read_text() for file in files)
    return [text[at : at + RESULT_CHARACTERS] for at in range(0, len(text), RESULT_CHARACTERS)]


def cpu_ms(processes: list[psutil.Process]) -> list[float]:
    return [1e3 * (times.user + times.system) for times in (it.cpu_times() for it in processes)]


def measure(url: str, server: psutil.Process, tokens: int, turns: int, first_result: str) -> None:
    results, processes = [first_result, *source_lines()], [server, *server.children()]

    def count(calls: int) -> int:
        counted = post(f"{url}/v1/messages/count_tokens", messages(results[:calls]))
        return json.loads(counted)["input_tokens"]

    calls = next(it for it in itertools.count(0, 10) if count(it) >= tokens)
    print(f"From {count(calls):,} tokens in {calls} calls. Milliseconds of CPU time for a turn:")
    for path, body_of in APIS.items():
        spent = []
        for turn in range(turns + 1):
            body = body_of(results[: calls + turn]) | {"stream": True, "cache_salt": path}
            before = cpu_ms(processes)
            post(f"{url}/v1/{path}", body | {"ignore_eos": True})
            spent.append([now - then for now, then in zip(cpu_ms(processes), before, strict=True)])
        (first, _), *later = spent  # the first turn computes the whole history
        http, engine = map(statistics.mean, zip(*later, strict=True))
        print(
            f"{path:>16}: {http + engine:.0f} ({http:.0f} for HTTP and text, {engine:.0f} for the "
            f"engine), and at most {max(map(sum, later)):.0f}. The first: {first:.0f} for text."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("--vocab-size", type=int, default=49152)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--first-result", default="Done.", help="try a special token's text")
    given, flags = parser.parse_known_args()
    flags += ["--tokenizer", given.tokenizer, "--load-format", "dummy", "--device", "cpu"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_xml"]
    flags += ["--reasoning-parser", "qwen3", "--max-num-batched-tokens", "4096", "--port", "0"]

    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(CONFIG | {"vocab_size": given.vocab_size}))
        command = [*STATELINE, "serve", model, "--disable-log-stats", *flags]
        server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        try:
            url, process = wait_for_url(server), psutil.Process(server.pid)
            measure(url, process, given.tokens, given.turns, given.first_result)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
