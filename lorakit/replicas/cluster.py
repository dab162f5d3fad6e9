"""Deploys engines for as long as this process is their gateway, on a Ray of its own or on a cluster."""

import asyncio
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from lorakit.errors import LorakitError, OptionError, first_line
from lorakit.replicas.plan import Plan, require_ray

if TYPE_CHECKING:
    from lorakit.replicas.service import ReplicaService

_OUR_ERROR = re.compile(r"^lorakit\.[\w.]+Error: (.+)", re.MULTILINE)


@contextmanager
def deployed(plan: Plan, address: str | None = None) -> Iterator["ReplicaService"]:
    require_ray()
    if address is None:  # Ray reads these when it is imported. The second makes its own address loopback
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray
    from ray import serve

    from lorakit.replicas.deployments import bind_engines
    from lorakit.replicas.service import ReplicaService

    with ExitStack() as held:
        held.callback(ray.shutdown)
        _connect(address)
        plan, cpus = _fit(plan, ray.cluster_resources(), is_local=address is None)
        name = f"lorakit-{secrets.token_hex(4)}"  # a cluster may have others
        if address is None or not _has_serve():
            quiet = {"log_level": "WARNING"}
            serve.start(proxy_location="Disabled", http_options={"host": "127.0.0.1"}, logging_config=quiet)
        if address:
            held.callback(serve.delete, name)
        try:
            handle = serve.run(bind_engines(plan, cpus), name=name, route_prefix=None)
        except RuntimeError as error:
            raise LorakitError(_cause_of_failure(name) or f"The replicas did not start. {error}") from None
        held.callback(handle.shutdown)
        yield asyncio.run(ReplicaService.connect(handle))


def _connect(address: str | None) -> None:
    import ray

    if address is None:
        # Left to count TPUs itself, Ray would ask a cloud's metadata address.
        ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, logging_level=logging.WARNING)
        return
    if address == "local" or "://" in address:
        raise OptionError(f"--ray-address takes the head node's HOST:PORT, or auto, and not {address!r}.")
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise OptionError(f"Cannot join the Ray cluster at {address}: {first_line(error)}.") from None


def _has_serve() -> bool:
    """Its HTTP options are then another's to choose."""
    from ray import serve

    status = serve.status()
    return bool(status.proxies or status.applications)


def _cause_of_failure(name: str) -> str | None:
    """What an engine said, of which Serve keeps only the traceback's text."""
    from ray import serve

    status = serve.status().applications.get(name)
    causes = _OUR_ERROR.findall("\n".join(each.message for each in status.deployments.values())) if status else []
    return causes[-1] if causes else None


def _fit(plan: Plan, resources: dict[str, float], is_local: bool) -> tuple[Plan, float | None]:
    """With the device chosen, and the CPUs for each replica. A cluster may grow, and this machine cannot."""
    gpus, engine = int(resources.get("GPU", 0)), plan.engine
    if gpus and engine.get("device", "auto") == "auto" and engine.get("backend") != "cpu":
        engine = engine | {"device": "cuda"}
    if not is_local:
        return replace(plan, engine=engine), None
    if "cuda" in (engine.get("device"), engine.get("backend")) and plan.replicas > gpus:
        raise OptionError(f"Each replica takes a GPU, and this machine has {gpus}. Lower --replicas, or --device cpu.")
    share = resources["CPU"] / plan.replicas
    return replace(plan, engine=engine), int(share) or int(share * 1000) / 1000
