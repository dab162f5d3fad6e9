"""Who may do what: keys, and the checks that keep web pages out."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, replace

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from lorakit.server.http.listening import address_of, is_loopback
from lorakit.server.options import ServerOptions

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


@dataclass(frozen=True)
class KeyHeader:
    """Where the clients of a protocol put their key."""

    name: str
    scheme: str = ""  # a word before the key
    alternative: "KeyHeader | None" = None

    def or_else(self, alternative: "KeyHeader") -> "KeyHeader":
        return replace(self, alternative=alternative)

    def keys_in(self, headers: Headers) -> list[str]:
        """A client may fill both headers, and only one of them with our key."""
        others = self.alternative.keys_in(headers) if self.alternative else []
        return [self._key_in(headers), *others]

    def _key_in(self, headers: Headers) -> str:
        value = headers.get(self.name, "")
        if not self.scheme:
            return value.strip()
        scheme, _, key = value.partition(" ")
        return key.strip() if scheme.lower() == self.scheme.lower() else ""

    def refusal(self) -> HTTPException:
        example = f"{self.scheme} KEY".strip()
        message = f"The key is missing or wrong. Send it in the header `{self.name}: {example}`."
        challenge = {"WWW-Authenticate": self.scheme} if self.scheme else None
        return HTTPException(401, message, challenge)


BEARER = KeyHeader("Authorization", "Bearer")
X_API_KEY = KeyHeader("x-api-key")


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
        self._keys: list[tuple[bytes, Caller]] = []
        for kind, keys in (("api", options.api_key), ("admin", options.admin_key)):
            for number, key in enumerate(keys, start=1):
                salt = secrets.token_hex(16)  # not made from the key, since traces show a digest of it
                caller = Caller(f"{kind}-{number}", salt, is_admin=kind == "admin")
                self._keys.append((_digest(key), caller))

    def refuse_web_pages(self, headers: Headers) -> None:
        """A page can post to any address, and by rebinding its own name can read the reply too."""
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d*\Z", "", host)
        if not self._answers_to(name):
            raise HTTPException(403, f"The server does not answer to the host {name[:200]!r}. --allow-host adds one.")
        origin = headers.get("origin")
        if origin is None or origin in self._options.allow_origin:
            return
        is_own_page = is_loopback(name) and origin == f"http://{host}"
        if not is_own_page:
            raise HTTPException(403, f"Web pages from {origin[:200]!r} are refused. --allow-origin lets one in.")

    def identify(self, headers: Headers, key_header: KeyHeader) -> Caller:
        offered = [_digest(key) for key in key_header.keys_in(headers)]
        # Digests have one length, and every key is tried, so the time taken tells nothing.
        matches = [caller for digest, caller in self._keys for each in offered if hmac.compare_digest(digest, each)]
        if not matches and self._options.api_key:
            raise key_header.refusal()
        caller = matches[-1] if matches else Caller()  # a key of both kinds is an admin's
        return replace(caller, is_admin=True) if self._is_local_admin(headers) else caller

    def _answers_to(self, name: str) -> bool:
        if is_loopback(name) or name in self._options.allow_host:
            return True
        if self._on_loopback:
            return False
        # Health checks and Prometheus come by address, and only a name can be rebound.
        return not self._options.allow_host or address_of(name) is not None

    def _is_local_admin(self, headers: Headers) -> bool:
        """Without an admin key, only this machine's own users may administer, and not through a proxy."""
        if not self._on_loopback or self._options.admin_key or self._options.allow_host:
            return False
        return not any(header in headers for header in _PROXY_HEADERS)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
