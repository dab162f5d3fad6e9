"""Keeps the replicas of lorakit's own Ray off the network."""

from typing import Any

from ray.serve._private import replica as serve_replica

from lorakit.base.errors import log


def keep_replica_on_loopback() -> None:
    """Call it in a replica's constructor, after which Serve opens a port for other deployments to call.

    Ray's other ports follow the node's address, which is loopback. This one is on every interface, and Serve has no
    setting for it, so the function that binds it is wrapped.
    """
    add_port = getattr(serve_replica, "add_port_to_grpc_server", None)
    if add_port is None:
        log.warning("This version of Ray may open a port on every interface. It refuses callers without Ray's token.")
        return

    def add_loopback_port(server: Any, address: str) -> Any:
        port = address.rpartition(":")[2]
        return add_port(server, f"127.0.0.1:{port}")

    serve_replica.add_port_to_grpc_server = add_loopback_port
