"""Sends a span for each request to an OTLP collector, with vLLM's name and attributes."""

import os
import time

from stateline import __version__
from stateline.config import checks
from stateline.errors import InvalidArgumentError, UnsupportedArgumentError
from stateline.frontend.output_processor import RequestListener
from stateline.frontend.request_state import RequestState

try:
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise UnsupportedArgumentError(
        "otlp_traces_endpoint needs OpenTelemetry's SDK. "
        "Run: pip install opentelemetry-sdk opentelemetry-exporter-otlp"
    ) from None

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class RequestTracer(RequestListener):
    """Makes a request's span once it has ended. A thread sends them, so no request waits."""

    def __init__(self, endpoint: str) -> None:
        # OpenTelemetry's variables may name the service otherwise.
        ours = Resource({"service.name": "stateline", "service.version": __version__})
        resource = Resource.create().merge(ours).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource)  # which flushes when Python exits
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = provider.get_tracer("stateline", __version__)

    def on_ended(self, request: RequestState) -> None:
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(request.trace_headers),
            SpanKind.SERVER,
            {f"gen_ai.{name}": value for name, value in self._attributes(request).items()},
            start_time=int(request.output.metrics.arrival_time * 1e9),
        )
        if request.error:  # its message may quote a user
            span.set_attribute("error.type", type(request.error).__name__)
            span.set_status(StatusCode.ERROR)
        span.end()

    def _attributes(self, request: RequestState) -> dict[str, str | float | list[str]]:
        params, times = request.params, request.output.metrics
        attributes: dict[str, str | float | list[str]] = {
            "request.id": request.output.request_id,
            "request.n": params.n,
            "request.temperature": params.temperature,
            "request.top_p": params.top_p,
            "response.finish_reasons": request.finish_reasons(),
            "usage.prompt_tokens": request.num_prompt_tokens,
            "usage.completion_tokens": times.num_generation_tokens,
            "latency.e2e": time.time() - times.arrival_time,
        }
        if params.max_tokens:
            attributes["request.max_tokens"] = params.max_tokens
        if times.first_token_time:
            attributes |= {
                "latency.time_in_queue": times.time_in_queue or 0.0,
                "latency.time_to_first_token": times.first_token_latency,
                "latency.time_in_model_prefill": times.first_token_ts - times.scheduled_ts,
                "latency.time_in_model_decode": times.last_token_ts - times.first_token_ts,
                "latency.time_in_model_inference": times.last_token_ts - times.scheduled_ts,
            }
        return attributes


def _exporter(endpoint: str) -> SpanExporter:
    """Speak gRPC, as vLLM does, unless OpenTelemetry's variables ask for HTTP."""
    variable = next(filter(os.environ.get, _PROTOCOL_VARIABLES), _PROTOCOL_VARIABLES[0])
    protocol = os.environ.get(variable) or "grpc"
    if checks.one_of(variable, protocol, ("grpc", "http/protobuf")) == "grpc":
        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    if not endpoint.startswith(("http://", "https://")):
        raise InvalidArgumentError(
            f"With {variable}={protocol}, otlp_traces_endpoint must be an http or https URL."
        )
    return over_http.OTLPSpanExporter(endpoint)
