"""Several engines on Ray Serve, behind the routes of one. Only `application` is public."""

from collections.abc import Mapping
from typing import Any

from lorakit.replicas.plan import Plan, require_ray

__all__ = ["application"]


def application(arguments: Mapping[str, Any]) -> Any:
    """What `serve deploy` and KubeRay import. It takes `model`, `replicas`, and the engine's and server's options."""
    plan = Plan.parse(arguments)
    require_ray()
    from lorakit.replicas.deployments import bind_gateway

    return bind_gateway(plan)
