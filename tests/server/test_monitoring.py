"""What an operator sees: metrics, probes and the log."""

import asyncio
import re
import socket
from datetime import datetime
from unittest.mock import AsyncMock, Mock

import pytest

from stateline import EngineDeadError
from stateline.protocol.engine_messages import EngineStats
from tests.server.running import ENDLESS, rest_of, wait_until

GOOD = {"prompt": [1, 2, 3], "max_tokens": 3, "ignore_eos": True}


def status_of(app, path):
    send = AsyncMock()
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    asyncio.run(app(scope | {"state": {}, "client": None}, AsyncMock(), send))
    return send.call_args_list[0].args[0]["status"]


def test_health_fails_once_the_engine_has():
    from stateline.entrypoints.server.http.routes import build_app
    from stateline.entrypoints.server.server_args import ServerArgs

    service = Mock(args=ServerArgs(["tiny"]))
    app = build_app(service, Mock())
    assert status_of(app, "/health") == status_of(app, "/ping") == 200
    service.engine.check_health.side_effect = EngineDeadError("It ended.")
    assert status_of(app, "/health") == status_of(app, "/ping") == 503


def test_only_a_busy_server_has_a_status_line():
    from stateline.entrypoints.server.http.prometheus import PrometheusMetrics

    engine = Mock(facts=Mock(max_model_len=None))
    engine.client.stats.return_value = EngineStats(running=0, waiting=0, arena_usage=0.0)
    engine.config = Mock(data_parallel_size=1, lora=None)
    metrics = PrometheusMetrics(engine, "tiny")
    assert metrics.status_line() is None
    engine.client.stats.return_value = EngineStats(running=2, waiting=3, arena_usage=0.25)
    assert metrics.status_line().endswith("2 running, 3 waiting, arena 25.0% full")


def test_a_bug_is_logged_with_its_request_and_counted(caplog):
    from stateline.entrypoints.server.http.request_log import RequestLogMiddleware
    from stateline.entrypoints.server.http.routes import build_app
    from stateline.entrypoints.server.server_args import ServerArgs

    service, metrics = Mock(args=ServerArgs(["tiny"])), Mock(server_load=0)
    service.check_served.side_effect = ZeroDivisionError
    app = RequestLogMiddleware(build_app(service, metrics), metrics, logs_requests=False)
    assert status_of(app, "/v1/models/tiny") == 500
    assert re.search(r"Request '\w+': GET '/v1/models/tiny' .* got 500", caplog.text)
    assert "ZeroDivisionError" in caplog.text
    assert metrics.on_http_request.call_args.args[:3] == ("GET", "/v1/models/{name:path}", 500)


@pytest.mark.parametrize(
    ("name", "bounds"),
    {
        "e2e_request_latency_seconds": ".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 "
        "960 1920 7680",
        "time_to_first_token_seconds": ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 "
        "10 20 40 80 160 640 2560",
        "inter_token_latency_seconds": ".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 "
        "20 40 80",
        "request_prompt_tokens": "1 2 5 10 20 50 100 200 500 1000 2000 5000 10000 20000",
    }.items(),
)
def test_buckets_are_vllms(server, name, bounds):
    found = re.findall(rf'^vllm:{name}_bucket.*le="(.*?)"', server.send("/metrics")[1], re.M)
    assert found == [*(str(float(bound)) for bound in bounds.split()), "+Inf"]


def test_a_requests_phases_add_up(server):
    def sums():
        names = ["queue_time", "prefill_time", "decode_time", "time_per_output_token"]
        names = ["e2e_request_latency", *(f"request_{name}" for name in names)]
        return [server.metric(f"{name}_seconds_sum") for name in names]

    before = sums()
    server.send("/v1/completions", GOOD)
    whole, queued, prefill, decode, per_token = (a - b for a, b in zip(sums(), before, strict=True))
    assert prefill > 0 and per_token == pytest.approx(decode / 2)
    assert queued + prefill + decode == pytest.approx(whole, abs=0.1)


def test_routers_can_read_the_arenas_size(server):
    (labels,) = re.findall(r"^vllm:cache_config_info{(.*)} 1.0$", server.send("/metrics")[1], re.M)
    config = dict(re.findall(r'(\w+)="(.*?)"', labels))
    assert config["enable_prefix_caching"] == "True" and config["engine"] == "0"
    assert int(config["block_size"]) * int(config["num_gpu_blocks"]) >= 4 * 32768


def test_load_counts_open_requests_and_a_client_that_leaves_is_logged(server):
    def load():
        return server.send("/load", key="none")[1]["server_load"]

    wait_until(lambda: load() == 0)
    left = server.log.read_text().count("its client left")
    with server.begin(ENDLESS | {"n": 2}), server.begin(ENDLESS | {"stream": True}):
        server.wait_for(running=3)
        assert load() == 2
    wait_until(lambda: load() == 0)
    assert server.log.read_text().count("its client left") == left + 2
    assert server.send("/ping", b"", key="none")[0] == 200


def test_requests_are_counted_by_route_and_status(server):
    def counts():
        series = [("/v1/completions", "2xx"), ("/v1/completions", "4xx"), ("none", "4xx")]
        return [server.metric("http_requests_total", handler=h, status=s) for h, s in series]

    server.send("/no/such/route")
    before = counts()
    server.send("/v1/completions", GOOD)
    server.send("/v1/completions", GOOD | {"temperature": -1})
    server.send("/v1/completions", GOOD, key="wrong")
    server.send("/no/other/route")
    assert counts() == [before[0] + 1, before[1] + 1, before[2] + 2]
    assert not re.search('handler="/(no|metrics)', server.send("/metrics")[1])


@pytest.mark.parametrize(
    ("head", "status", "cause"),
    [
        ("GET /version HTTP/1.1", 401, "Send the API key"),
        ("GET /a%0Ab HTTP/1.1\r\nx-api-key: other", 404, r"'/a\nb'"),
        ("POST /v1/messages HTTP/1.1\r\nx-api-key: other", 400, "JSON"),
        ("GET /" + "a" * 2**16, 431, "over the limit"),
        ("nonsense", 400, "valid HTTP"),
    ],
    ids=["key", "route", "body", "size", "protocol"],
)
def test_every_failure_has_a_line_with_its_time_and_id(server, head, status, cause):
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"{head}\r\nconnection: close\r\n\r\n".encode())
    name = re.search(r"x-request-id: (\w+)", rest_of(connection).decode())[1]
    line = wait_until(lambda: re.search(f".*{name}.*", server.log.read_text()))[0]
    moment, level, rest = line.split(" ", 2)
    assert abs(datetime.now().astimezone() - datetime.fromisoformat(moment)).total_seconds() < 60
    assert level == "WARNING" and f"got {status}" in rest and cause in rest


def test_a_failures_line_hides_what_its_message_quotes(server):
    openai = pytest.importorskip("openai")
    messages = [{"role": "user", "content": {"text": "my diary"}}]
    with pytest.raises(openai.BadRequestError, match="my diary"):
        server.client.chat.completions.create(
            model="tiny", messages=messages, extra_headers={"x-request-id": "mine-%s"}
        )
    line = wait_until(lambda: re.search("Request 'mine-%s'.*", server.log.read_text()))[0]
    assert "content" in line and "diary" not in server.log.read_text()


@pytest.mark.parametrize(
    "form", [{"regex": "my diary("}, {"grammar": "start: diary"}, {"json": {"type": "diary"}}]
)
def test_a_failures_line_hides_what_another_library_repeats(server, form):
    before = server.log.read_text().count("can't be compiled")
    status, reply = server.send("/v1/completions", GOOD | {"structured_outputs": form})
    assert status == 400 and "diary" in reply["error"]["message"]
    wait_until(lambda: server.log.read_text().count("can't be compiled") > before)
    assert "diary" not in server.log.read_text()


def test_the_lines_of_both_processes_have_times(server):
    lines = server.log.read_text().splitlines()
    for words in ("--swap-space has no effect", "Memory: weights", "Serving on"):
        (line,) = (line for line in lines if words in line)
        assert datetime.fromisoformat(line.split()[0]).tzinfo
