"""The real server, in a process of its own, on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

import stateline
from stateline import cli
from tests.server.forking import ForkedCommand

KEY = "open-sesame"
_SEARCH_PATH = str(Path(stateline.__file__).parents[1]), os.environ.get("PYTHONPATH")
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, _SEARCH_PATH)),
    "OMP_NUM_THREADS": "1",
}
STATELINE = [sys.executable, "-m", "stateline"]
FEW_FILES = ["sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh"]  # fewer than a test's connections
ON_CPU = ["--device", "cpu", "--dtype", "float32"]
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 30_000, "ignore_eos": True}
LONG = ["--hf-overrides", '{"max_position_embeddings": 32768}']
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def rest_of(connection):
    with connection:
        return connection.makefile("rb").read()


class Server:
    def __init__(self, log: Path, *arguments):
        openai = pytest.importorskip("openai")
        self.log = log
        keys = ["--api-key", "other", KEY]
        self.process = self._start(["serve", *map(str, arguments), *ON_CPU, "--port", "0", *keys])
        self.port = int(wait_until(self._announced_port, 600)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        # Any other frontends are started before the engines.
        children = sorted(psutil.Process(self.process.pid).children(), key=lambda it: it.pid)
        found = re.search(r"(\d+) replicas each", log.read_text())
        replicas = int(found[1]) if found else 1
        self.frontends, self.engines = children[:-replicas], children[-replicas:]
        self.engine = self.engines[0]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def _start(self, arguments):
        with self.log.open("w") as file:
            command = [*FEW_FILES, *STATELINE, *arguments]
            return subprocess.Popen(command, stderr=file, env=ENVIRONMENT)

    def _announced_port(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"Serving on http://127.0.0.1:(\d+)\n", self.log.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def send(self, path, body=None, key=KEY):
        """Return the status, and the body's JSON or text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"})
        try:
            response = _DIRECT.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            is_json = response.headers["content-type"] == "application/json"
            return response.status, json.loads(text) if is_json else text

    def begin(self, body, length=None, key=KEY, path="/v1/completions") -> socket.socket:
        """Send a request, and read nothing."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", self.port))
        head = (
            f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {key}\r\n"
            f"Connection: close\r\nContent-Length: {length or len(data)}\r\n\r\n"
        )
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name, **labels):
        """Sum the series that have these labels. The name's `vllm:` may be left out."""
        found = re.findall(rf"^(?:vllm:)?{name}{{(.*)}} (\S+)$", self.send("/metrics")[1], re.M)
        wanted = [f'{key}="{label}"' for key, label in labels.items()]
        lines = [value for has, value in found if all(each in has for each in wanted)]
        assert lines, name
        return sum(map(float, lines))

    def wait_for(self, running, waiting=0):
        names = ("num_requests_running", "num_requests_waiting")
        wait_until(lambda: tuple(map(self.metric, names)) == (running, waiting))

    def wait_until_empty(self):
        self.wait_for(0)
        wait_until(lambda: self.metric("kv_cache_usage_perc") == 0)


class ForkedServer(Server):
    """Starts much sooner, for a test that needs a server of its own and ignores its memory."""

    def _start(self, arguments):
        return ForkedCommand(arguments, self.log)


def run_in_process(*arguments):
    """Run a `stateline` command in this process, and return its exit status."""
    with pytest.raises(SystemExit) as ending:
        cli.main(list(map(str, arguments)))
    return ending.value.code
