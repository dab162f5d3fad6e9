"""The two deployments: the engines, and for an application that Ray imports, the gateway in front of them."""

import os
from contextlib import ExitStack
from dataclasses import replace

from fastapi import FastAPI
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.util.queue import Queue

from lorakit.replicas.plan import Plan
from lorakit.replicas.replica import Replica
from lorakit.replicas.service import ReplicaService
from lorakit.server.app import open_app
from lorakit.server.monitoring.request_log import show_log
from lorakit.server.options import ServerOptions

# Serve's own limit would hold back /health and the 429s, so it stays above the gateway's.
_SPARE_CALLS = 256
_HEALTH_CHECK_SECONDS = 5


class Gateway:
    """There is one, since it keeps the log of changes, the placement, the keys' salts and the limits."""

    async def __init__(self, engines: DeploymentHandle, options: ServerOptions) -> None:  # type: ignore[misc]
        # A cluster hands out secrets as variables.
        from_variables = ServerOptions.parse(
            {
                "api_key": os.environ.get("LORAKIT_API_KEY", "").split(),
                "admin_key": os.environ.get("LORAKIT_ADMIN_KEY", "").split(),
            }
        )
        options = replace(
            options,
            api_key=options.api_key or from_variables.api_key,
            admin_key=options.admin_key or from_variables.admin_key,
        )
        show_log()
        self._held = ExitStack()
        service = await ReplicaService.connect(engines)
        # Serve's proxy may listen anywhere, so nobody counts as a local user.
        self._app = self._held.enter_context(open_app(service, options, on_loopback=False))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def __del__(self) -> None:
        self._held.close()


def bind_engines(plan: Plan, start_errors: Queue | None = None) -> serve.Application:
    """A replica that cannot start puts its error in `start_errors`."""
    cpus = plan.cpus or plan.engine.get("threads") or 1
    deployment = serve.deployment(
        Replica,
        name="engines",
        num_replicas=plan.replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": int(plan.takes_gpus)},
        max_ongoing_requests=plan.server.max_concurrent_requests + _SPARE_CALLS,
        request_router_config=RequestRouterConfig(request_router_class="lorakit.replicas.router.AffinityRouter"),
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=plan.server.drain_seconds,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    without_keys = replace(plan.server, api_key=(), admin_key=())  # only the gateway needs them
    return deployment.bind(replace(plan, server=without_keys), start_errors)


def bind_gateway(plan: Plan) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Gateway),
        name="gateway",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=plan.server.max_concurrent_requests + _SPARE_CALLS,
        graceful_shutdown_timeout_s=plan.server.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(bind_engines(plan), plan.server)
