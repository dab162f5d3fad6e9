"""What sets one HTTP API apart from another. Keys, limits, hang-ups and logs are the same for all."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi import APIRouter
from starlette.routing import BaseRoute, Match, Route
from starlette.types import Scope

from lorakit.server.http.access import BEARER, KeyHeader
from lorakit.server.http.failures import Failure
from lorakit.server.options import ServerOptions
from lorakit.server.service.protocol import Json, Service


@dataclass(frozen=True)
class HttpProtocol:
    """To add an API, make one of these in a folder under `protocols/`, and list it in `app.PROTOCOLS`."""

    routes: Callable[[Service, ServerOptions], APIRouter]
    error_reply: Callable[[Failure], tuple[int, Json]]  # gives the status and the body
    key_header: KeyHeader = BEARER


class ProtocolTable:
    """Tells a request's protocol before it is routed, since the gate may refuse it sooner than that."""

    def __init__(self, default: HttpProtocol) -> None:
        self._default = default
        self._routes: list[tuple[BaseRoute, HttpProtocol]] = []

    def add(self, protocol: HttpProtocol, router: APIRouter) -> None:
        self._routes += [(route, protocol) for route in router.routes]

    def protocol_of(self, scope: Scope, path: str) -> HttpProtocol:
        for route, protocol in self._routes:
            match, _ = route.matches(scope)
            if match != Match.NONE:  # a partial match has the right path and the wrong method
                return protocol
        for route, protocol in self._routes:
            if isinstance(route, Route) and path.startswith(f"{route.path}/"):  # an unknown path below it
                return protocol
        return self._default
