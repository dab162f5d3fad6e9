"""OpenTelemetry spans: one for each request, and under it one for each answer. They hold no text."""

from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import Scope

from lorakit.server.http.exchange import Exchange, FinishedAnswer, path_of, route_of

_EXPORT_SECONDS = 3


class Spans:
    """Has a provider of its own, so the process's global one is left alone."""

    def __init__(self, endpoint: str) -> None:
        has_path = urlsplit(endpoint).path.strip("/")
        url = endpoint if has_path else f"{endpoint.rstrip('/')}/v1/traces"
        ours = Resource.create({"service.name": "lorakit", "service.version": version("lorakit")})
        resource = ours.merge(OTELResourceDetector().detect())  # the OTEL_ variables win
        exporter = OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("lorakit")

    def record(self, scope: Scope, exchange: Exchange) -> None:
        """Afterwards, with the times filled in, so that nothing is traced while it runs."""
        if path_of(scope) in ("/health", "/metrics"):
            return
        method, route = route_of(scope)
        span = self._tracer.start_span(
            f"{method} {route}",
            context=TraceContextTextMapPropagator().extract(dict(Headers(scope=scope))),
            kind=trace.SpanKind.SERVER,
            attributes={
                "http.request.method": method,
                "http.route": route,
                "http.response.status_code": exchange.status,
            },
            start_time=_nanoseconds(exchange.started),
        )
        if exchange.is_server_error:
            span.set_status(trace.StatusCode.ERROR)
        if exchange.run:
            span.set_attribute("gen_ai.request.model", exchange.run.model)
        for finished in exchange.finished:
            self._answer(span, finished)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()

    def _answer(self, request: trace.Span, finished: FinishedAnswer) -> None:
        done = finished.completion
        stop = finished.time
        start = stop - done.total_seconds
        attributes = {
            "gen_ai.response.id": done.id,
            "gen_ai.response.finish_reasons": [done.finish_reason],
            "gen_ai.usage.input_tokens": done.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": done.cached_tokens,
            "gen_ai.usage.output_tokens": len(done.token_ids),
        }
        answer = self._span("answer", request, start, stop, attributes)
        first_token = stop if done.first_token_seconds is None else start + done.first_token_seconds
        admitted = min(start + (finished.queue_seconds or 0.0), first_token)
        self._span("queue", answer, start, admitted)
        self._span("prefill", answer, admitted, first_token)
        self._span("decode", answer, first_token, stop)

    def _span(self, name: str, parent: trace.Span, start: float, stop: float, attributes: Any = None) -> trace.Span:
        context = trace.set_span_in_context(parent)
        span = self._tracer.start_span(name, context, attributes=attributes, start_time=_nanoseconds(start))
        span.end(_nanoseconds(stop))
        return span


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
