"""The FastAPI application over a `Service`."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from lorakit.base.errors import warn
from lorakit.server.http.access import Access
from lorakit.server.http.failures import install_handlers
from lorakit.server.http.gate import Gate, Observer
from lorakit.server.http.images import ImageFetcher
from lorakit.server.http.limits import Capacity
from lorakit.server.monitoring.request_log import log_request
from lorakit.server.monitoring.routes import HttpMetrics, monitoring_routes
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.admin import admin_routes
from lorakit.server.protocols.openai.routes import openai_routes
from lorakit.server.protocols.tgi.routes import tgi_routes
from lorakit.server.service.protocol import Service


@contextmanager
def open_app(service: Service, options: ServerOptions, on_loopback: bool) -> Iterator[FastAPI]:
    if not options.otlp_endpoint:
        yield create_app(service, options, on_loopback)
        return
    from lorakit.server.monitoring.spans import Spans  # an optional extra

    with closing(Spans(options.otlp_endpoint)) as spans:
        yield create_app(service, options, on_loopback, [spans.record])


def create_app(
    service: Service, options: ServerOptions, on_loopback: bool, observers: Iterable[Observer] = ()
) -> FastAPI:
    """`observers` are told of each request when it has ended."""
    if not on_loopback and not options.api_key:
        warn("The server has no key, so anyone who can reach it can use it. Set --api-key.")
    # The documentation pages are off because they load their scripts from another host.
    app = FastAPI(title="lorakit", version=version("lorakit"), docs_url=None, redoc_url=None)
    install_handlers(app)
    seats = Capacity(options.max_concurrent_requests, "requests at once")
    http_metrics = HttpMetrics(seats)
    app.include_router(openai_routes(service, ImageFetcher(options.allow_image_host)))
    app.include_router(tgi_routes(service))
    app.include_router(admin_routes(service))
    app.include_router(monitoring_routes(service, http_metrics))
    app.add_middleware(Gate, Access(options, on_loopback), seats, [log_request, http_metrics.count, *observers])
    if options.allow_origin:  # outside the gate, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allow_origin, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return app
