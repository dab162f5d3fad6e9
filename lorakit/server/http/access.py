"""Who may do what: keys, and the checks that keep web pages out."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from lorakit.server.http.listening import address_of, is_loopback
from lorakit.server.options import ServerOptions

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


@dataclass(frozen=True)
class Caller:
    name: str | None = None  # of its key, for the log
    salt: str | None = None
    is_admin: bool = False

    def salted(self, own_salt: str | None) -> str | None:
        """A request's cache_salt divides its key's part of the cache, and cannot lead out of it."""
        if self.salt is None or own_salt is None:
            return self.salt or own_salt
        return f"{self.salt}:{own_salt}"


class Access:
    def __init__(self, options: ServerOptions, on_loopback: bool) -> None:
        self._options = options
        self._on_loopback = on_loopback
        # The salts are random, since traces show a digest of them.
        self._keys = [
            (_digest(key), Caller(f"{kind}-{number}", secrets.token_hex(16), kind == "admin"))
            for kind, keys in (("api", options.api_key), ("admin", options.admin_key))
            for number, key in enumerate(keys, start=1)
        ]

    def refuse_web_pages(self, headers: Headers) -> None:
        """A page can post to any address, and by rebinding its own name can read the reply too."""
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d*\Z", "", host)
        is_local = is_loopback(name)
        # Off loopback, health checks and Prometheus come by address, and only a name can be rebound.
        is_guarded = self._on_loopback or (self._options.allow_host and address_of(name) is None)
        if is_guarded and not is_local and name not in self._options.allow_host:
            raise HTTPException(403, f"The server does not answer to the host {name[:200]!r}. --allow-host adds one.")
        origin = headers.get("origin")
        if origin is not None and origin not in self._options.allow_origin:  # noqa: SIM102
            if not (is_local and origin == f"http://{host}"):
                raise HTTPException(403, f"Web pages from {origin[:200]!r} are refused. --allow-origin lets one in.")

    def identify(self, headers: Headers) -> Caller:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        offered = _digest(key.strip() if scheme.lower() == "bearer" else "")
        # Digests have one length, and every key is tried, so the time taken tells nothing.
        matches = [caller for digest, caller in self._keys if hmac.compare_digest(digest, offered)]
        if not matches and self._options.api_key:
            message = "The key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        caller = matches[-1] if matches else Caller()
        return Caller(caller.name, caller.salt, caller.is_admin or self._is_owner(headers))

    def _is_owner(self, headers: Headers) -> bool:
        """Without an admin key, only this machine's own users may administer, and not through a proxy."""
        is_private = self._on_loopback and not (self._options.admin_key or self._options.allow_host)
        return is_private and not any(header in headers for header in _PROXY_HEADERS)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
