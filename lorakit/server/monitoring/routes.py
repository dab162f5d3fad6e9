"""/health and /metrics."""

from dataclasses import dataclass

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector, generate_latest
from starlette.types import Scope

from lorakit.server.http.exchange import Exchange, route_of
from lorakit.server.limits import Capacity
from lorakit.server.monitoring.vllm_metrics import as_vllm_metrics
from lorakit.server.service.protocol import Service

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class HttpMetrics:
    def __init__(self, seats: Capacity) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self._replies = Counter(
            "lorakit_http_requests",
            "Requests that ended.",
            ["route", "status"],
            registry=registry,
        )
        in_flight = Gauge(
            "lorakit_http_in_flight",
            "Answers that count towards the limit.",
            registry=registry,
        )
        in_flight.set_function(lambda: seats.used)
        ProcessCollector(registry=registry)

    def count(self, scope: Scope, exchange: Exchange) -> None:
        _, route = route_of(scope)
        self._replies.labels(route, exchange.status).inc()


@dataclass(frozen=True)
class _Collected:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        # The library adds a series for the time that each was created, and its switch for that is global.
        for metric in self.metrics:
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
        return self.metrics


def monitoring_routes(service: Service, http_metrics: HttpMetrics) -> APIRouter:
    router = APIRouter()

    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health() -> dict[str, str]:
        problem = await service.problem()
        if problem:
            raise HTTPException(503, problem)
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        own = await service.metrics()
        collected = _Collected([*own, *as_vllm_metrics(own), *http_metrics.registry.collect()])
        return Response(generate_latest(collected), media_type=_TEXT_FORMAT)

    return router
