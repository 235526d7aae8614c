"""Spans, as a collector on loopback receives them."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import stateline
from stateline import InvalidArgumentError, SamplingParams
from tests.api.test_failures import POISON, write_poisoned_model
from tests.api.text_model import SMALL
from tests.server.forking import ForkedEngine, engines_from
from tests.server.running import ENDLESS, ENVIRONMENT, LONG, Server, wait_until
from tests.server.test_async_llm import last_of

TRACE, PARENT = "ab" * 16, "cd" * 8
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


class Collector:
    """Keeps what it is sent."""

    def __init__(self):
        self.messages = pytest.importorskip(
            "opentelemetry.proto.collector.trace.v1.trace_service_pb2"
        )
        self.received = []

    def Export(self, request, _):
        self.received += request.resource_spans
        return self.messages.ExportTraceServiceResponse()

    @property
    def spans(self):
        spans = [span for it in self.received for scope in it.scope_spans for span in scope.spans]
        return {attributes(span)["gen_ai.request.id"]: span for span in spans}


def attributes(holder):
    def plain(value):
        held = getattr(value, value.WhichOneof("value"))
        return list(map(plain, held.values)) if value.HasField("array_value") else held

    return {pair.key: plain(pair.value) for pair in holder.attributes}


@pytest.fixture
def over_grpc():
    collector, grpc = Collector(), pytest.importorskip("grpc")
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    collector.stop = lambda: server.stop(0).wait()
    server.start()
    yield collector
    collector.stop()


@pytest.fixture
def over_http(monkeypatch):
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(collector.messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv(PROTOCOL, "http/protobuf")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        collector.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        yield collector
        server.shutdown()


@pytest.mark.slow
def test_the_server_sends_a_span_however_a_request_ends(
    over_grpc, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setitem(ENVIRONMENT, "no_proxy", "127.0.0.1")
    monkeypatch.setitem(ENVIRONMENT, "OTEL_BSP_SCHEDULE_DELAY", "600000")  # so only the exit sends
    model = write_poisoned_model(checkpoint, tmp_path / "model")
    flags = ["--otlp-traces-endpoint", over_grpc.endpoint, *LONG]
    with Server(tmp_path / "log", model, *flags) as server:

        def complete(name, **fields):
            headers = HEADERS | {"x-request-id": name}
            server.client.completions.create(model=str(model), extra_headers=headers, **fields)

        complete("good", prompt=[1, 2, 3], max_tokens=4, logit_bias={5: 100}, top_p=0.5)
        with pytest.raises(Exception, match="NaN"):
            complete("bad", prompt=[POISON])
        with server.begin(ENDLESS | {"logit_bias": {5: 100}}):
            server.wait_for(running=1)
        server.wait_for(running=0)
        server.process.terminate()
        assert server.process.wait(60) == 0

    spans = over_grpc.spans
    good, bad, (left,) = spans.pop("good"), spans.pop("bad"), spans.values()
    assert attributes(over_grpc.received[0].resource)["service.name"] == "stateline"
    assert (good.name, good.status.code) == ("llm_request", 0)
    assert (good.trace_id.hex(), good.parent_span_id.hex()) == (TRACE, PARENT)
    found = {name.removeprefix("gen_ai."): value for name, value in attributes(good).items()}
    expected = {"usage.prompt_tokens": 3, "usage.completion_tokens": 4, "request.top_p": 0.5}
    assert found.items() >= expected.items() and found["response.finish_reasons"] == ["length"]
    seconds = (good.end_time_unix_nano - good.start_time_unix_nano) / 1e9
    assert 0 < found["latency.time_to_first_token"] <= found["latency.e2e"] <= seconds
    assert (bad.status.code, attributes(bad)["error.type"]) == (2, "GenerationError")
    assert attributes(left)["gen_ai.response.finish_reasons"] == ["abort"]
    assert not left.parent_span_id


@pytest.mark.slow
def test_every_frontend_process_sends_its_spans(over_grpc, folder, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "no_proxy", "127.0.0.1")
    monkeypatch.setitem(ENVIRONMENT, "OTEL_BSP_SCHEDULE_DELAY", "600000")
    flags = ["--otlp-traces-endpoint", over_grpc.endpoint, "--api-server-count", 2]
    with Server(tmp_path / "log", folder, *flags) as server:
        for _ in range(16):  # each on a connection of its own
            assert server.send("/v1/completions", {"prompt": "Hi", "max_tokens": 1})[0] == 200
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert len(over_grpc.spans) == 16


@pytest.mark.slow
def test_a_collector_that_is_down_fails_no_request(over_grpc, folder, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "no_proxy", "127.0.0.1")
    over_grpc.stop()
    with Server(tmp_path / "log", folder, "--otlp-traces-endpoint", over_grpc.endpoint) as server:
        assert server.send("/v1/completions", {"prompt": "Hi"})[0] == 200
        wait_until(lambda: "UNAVAILABLE" in server.log.read_text())
        assert server.send("/v1/completions", {"prompt": "Hi"})[0] == 200
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_programs_send_spans_too(over_http, folder):
    arguments = SMALL | {"otlp_traces_endpoint": over_http.endpoint}
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    outputs = stateline.LLM(folder, **arguments).generate(["a", "b"], params)
    with engines_from(ForkedEngine), stateline.AsyncLLM(folder, **arguments) as llm:
        asyncio.run(last_of(llm.generate("c", params, "mine", trace_headers=HEADERS)))
    wait_until(lambda: len(over_http.spans) == 3)
    assert over_http.spans.keys() == {"mine", *(output.request_id for output in outputs)}
    assert over_http.spans["mine"].trace_id.hex() == TRACE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "complaint"), [("http/json", PROTOCOL), ("http/protobuf", "must be an http")]
)
def test_a_bad_protocol_is_named(over_http, folder, monkeypatch, protocol, complaint):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(InvalidArgumentError, match=complaint):
        stateline.LLM(folder, otlp_traces_endpoint="127.0.0.1:4317")


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.delitem(sys.modules, "stateline.entrypoints.tracing", raising=False)
    with pytest.raises(InvalidArgumentError, match="pip install opentelemetry-sdk"):
        stateline.LLM(folder, otlp_traces_endpoint="127.0.0.1:4317")
