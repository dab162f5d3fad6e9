"""Deploys engines for as long as this process is their gateway, on a Ray of its own or on a cluster."""

import asyncio
import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError, first_line
from lorakit.replicas.plan import Plan, require_ray

if TYPE_CHECKING:
    from lorakit.replicas.service import ReplicaService

_ADDRESS = re.compile(r"\[?([\w.:-]+?)\]?:(\d{1,5})")
_CONNECT_SECONDS = 10


@contextmanager
def deployed(plan: Plan, address: str | None = None) -> Iterator["ReplicaService"]:
    if address is None:  # Ray reads these when it is imported
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes its own address loopback
        os.environ.setdefault("RAY_AUTH_MODE", "token")  # against this machine's other users
    require_ray()
    import ray
    from ray import serve

    from lorakit.replicas.service import ReplicaService
    from lorakit.replicas.starting import start, start_serve_if_absent, without_tracebacks

    # After a failure Ray's lines go on arriving, so `starting` is left last.
    with ExitStack() as starting, ExitStack() as held:
        held.callback(ray.shutdown)
        _connect(address)
        starting.enter_context(without_tracebacks())
        resources = ray.cluster_resources()
        plan = plan.on_a_cluster(resources) if address else plan.on_this_machine(resources)
        name = f"lorakit-{secrets.token_hex(4)}"  # a cluster may have others
        start_serve_if_absent()
        if address:
            held.callback(serve.delete, name)
        handle = start(plan, name)
        held.callback(handle.shutdown)
        starting.close()
        yield asyncio.run(ReplicaService.connect(handle))


def _connect(address: str | None) -> None:
    import ray

    if address is None:
        # Left to count TPUs itself, Ray would ask a cloud's metadata address.
        ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, logging_level=logging.WARNING)
        return
    head = _ADDRESS.fullmatch(address)
    if not head and address != "auto":
        raise OptionError(f"--ray-address takes the head node's HOST:PORT, or auto, and not {address!r}.")
    try:
        if head:  # Ray itself would go on trying for minutes
            port = Checker(OptionError).whole("its port", int(head[2]), 1, 65535)
            socket.create_connection((head[1], port), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise OptionError(f"Cannot join the Ray cluster at {address}: {first_line(error)}.") from None
