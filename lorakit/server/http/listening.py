"""Claims a port. It needs no engine, so a port in use is reported before a model loads."""

import ipaddress
import socket

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError, first_line


def bind(host: str, port: int) -> socket.socket:
    Checker(OptionError).whole("port", port, 0, 65535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Naming TCP makes asyncio turn Nagle's algorithm off, which would add 40 ms to each reply.
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _refusal(host, port, error) from None
    return listener


def listen(listener: socket.socket) -> None:
    """Two servers that start together can both bind a port. The second finds out here."""
    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _refusal(host, port, error) from None


def _refusal(host: str, port: int, error: Exception) -> OptionError:
    return OptionError(f"Cannot listen on {host}:{port}: {first_line(error)}. Choose another port or host.")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    """By its spelling alone: whoever owns a name can make it resolve to anything."""
    address = address_of(host)
    return address.is_loopback if address else host == "localhost"


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name."""
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
