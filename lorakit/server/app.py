"""The FastAPI application over a `Service`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from lorakit.base.errors import warn
from lorakit.server.http.access import Access
from lorakit.server.http.exchange import SharedResources
from lorakit.server.http.gate import Gate, Observer
from lorakit.server.http.protocol import HttpProtocol, ProtocolTable
from lorakit.server.http.replies import install_error_handlers
from lorakit.server.monitoring.request_log import log_request
from lorakit.server.monitoring.routes import HttpMetrics, monitoring_routes
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.admin import ADMIN
from lorakit.server.protocols.anthropic.routes import ANTHROPIC
from lorakit.server.protocols.models import MODELS
from lorakit.server.protocols.openai.routes import OPENAI
from lorakit.server.protocols.pooling.routes import POOLING
from lorakit.server.protocols.responses.routes import RESPONSES
from lorakit.server.protocols.tgi.routes import TGI
from lorakit.server.protocols.training import PAUSE, SERVER_INFO
from lorakit.server.service.protocol import Service

# A path that none of them has, such as /metrics, takes its key header and its shape of error from the first.
PROTOCOLS = (OPENAI, RESPONSES, ANTHROPIC, MODELS, POOLING, TGI, ADMIN, SERVER_INFO, PAUSE)


@contextmanager
def open_app(service: Service, options: ServerOptions, on_loopback: bool) -> Iterator[FastAPI]:
    if not options.otlp_endpoint:
        yield create_app(service, options, on_loopback)
        return
    from lorakit.server.monitoring.spans import Spans  # an optional extra

    with closing(Spans(options.otlp_endpoint)) as spans:
        yield create_app(service, options, on_loopback, [spans.record])


def create_app(
    service: Service,
    options: ServerOptions,
    on_loopback: bool,
    observers: Iterable[Observer] = (),
    protocols: Sequence[HttpProtocol] = PROTOCOLS,
) -> FastAPI:
    """`observers` are told of each request when it has ended."""
    if not on_loopback and not options.api_key:
        warn("The server has no key, so anyone who can reach it can use it. Set --api-key.")
    # The documentation pages are off because they load their scripts from another host.
    app = FastAPI(title="lorakit", version=version("lorakit"), docs_url=None, redoc_url=None)
    install_error_handlers(app)

    shared = SharedResources(options.max_concurrent_requests)
    app.state.shared = shared
    http_metrics = HttpMetrics(shared.seats)
    table = ProtocolTable(default=protocols[0])
    for protocol in protocols:
        router = protocol.routes(service, options)
        table.add(protocol, router)
        app.router.routes += router.routes  # include_router would match each request twice
    app.include_router(monitoring_routes(service, http_metrics))

    app.add_middleware(
        Gate,
        protocols=table,
        access=Access(options, on_loopback),
        shared=shared,
        observers=[log_request, http_metrics.count, *observers],
    )
    if options.allow_origin:  # outside the gate, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    return app
