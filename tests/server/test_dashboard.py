"""A real Prometheus scrapes the server, and answers what vLLM's stock Grafana dashboard asks."""

import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.server.running import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus on the PATH"),
]
MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"


def dashboard_queries():
    """Return each panel's queries, with the dashboard's variables filled in."""

    def now(name):
        return f'vllm:{name}{{model_name="tiny"}}'

    def rate(name, function="rate"):
        return f"{function}({now(name)}[1m])"

    queries = []
    latencies = "e2e_request_latency inter_token_latency request_time_per_output_token"
    for name in (*latencies.split(), "time_to_first_token"):
        buckets = f"sum by(le) ({rate(f'{name}_seconds_bucket')})"
        queries += [f"histogram_quantile({share}, {buckets})" for share in (0.99, 0.95, 0.9, 0.5)]
        queries.append(f"{rate(f'{name}_seconds_sum')} / {rate(f'{name}_seconds_count')}")
    queries += map(now, ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"])
    for kind in ("prompt", "generation"):
        queries.append(rate(f"{kind}_tokens_total"))
        queries.append(f"sum by(le) ({rate(f'request_{kind}_tokens_bucket', 'increase')})")
    queries.append(f"sum by(finished_reason) ({rate('request_success_total', 'increase')})")
    queries += (rate(f"request_{it}_time_seconds_sum") for it in ("queue", "prefill", "decode"))
    return [*queries, rate("request_max_num_generation_tokens_sum")]


@pytest.fixture
def ask(server, tmp_path):
    """Calls the API of a Prometheus that scrapes the server, and has the manual's alerts."""
    (tmp_path / "rules.yaml").write_text(re.search("```yaml(.*?)```", MANUAL.read_text(), re.S)[1])
    job = {"job_name": "tiny", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": often, "rule_files": ["rules.yaml"], "scrape_configs": [job]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def call(route, **fields):
        assert process.poll() is None
        with suppress(ConnectionError, ValueError):  # until it is ready
            connection = HTTPConnection("127.0.0.1", port)
            connection.request("GET", f"/api/v1/{route}?{urlencode(fields)}")
            return json.load(connection.getresponse())["data"]

    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data"]
    command = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            yield call
        finally:
            process.kill()


def test_every_query_of_the_stock_dashboard_has_a_value(server, ask):
    def values(query):
        return [float(series["value"][1]) for series in ask("query", query=query)["result"]]

    wait_until(lambda: ask("label/model_name/values") == ["tiny"])
    for length in (5, 50, 500):
        body = {"prompt": [1] * length, "max_tokens": 9, "ignore_eos": True}
        assert server.send("/v1/completions", body)[0] == 200
    generated = server.metric("generation_tokens_total")
    wait_until(lambda: values("vllm:generation_tokens_total") == [generated])

    answers = {query: values(query) for query in dashboard_queries()}
    assert len(answers) == 32
    for query, found in answers.items():
        assert found and all(map(math.isfinite, found)), query
        assert max(found) > 0 or query.startswith("vllm:"), query  # an idle server's gauges are 0
    assert values('vllm:e2e_request_latency_seconds_bucket{le="30.0"}')

    (group,) = ask("rules")["groups"]
    for rule in group["rules"]:
        assert values(rule["query"].rpartition(" > ")[0]), "it has no value to compare"
