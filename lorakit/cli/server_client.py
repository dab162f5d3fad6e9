"""Calls a running lorakit server, and turns what goes wrong into errors that a user can act on."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import httpx2

from lorakit.base.checks import as_path
from lorakit.base.errors import ContextOverflowError, LorakitError, first_line
from lorakit.server.http.listening import is_loopback
from lorakit.server.options import ServerOptions

_SHORT_WAIT = httpx2.Timeout(10)
# An answer may wait long in a busy server's queue, and an adapter for its download. Ctrl-C ends the wait.
_LONG_WAIT = httpx2.Timeout(10, read=None)


class ServerClient:
    def __init__(self, url: str, api_key: str | None, admin_key: str | None) -> None:
        with_scheme = url if "://" in url else f"http://{url}"
        self.url = with_scheme.rstrip("/").removesuffix("/v1")
        ServerOptions.parse({"api_key": api_key, "admin_key": admin_key})  # refuses a key that no header can hold
        self._as_admin = _bearer(admin_key or api_key)
        try:
            self._is_local = is_loopback(httpx2.URL(self.url).host)
            # A proxy that the environment names could not reach this machine's own server.
            self.connection: dict[str, Any] = {
                "base_url": self.url,
                "headers": _bearer(api_key or admin_key),
                "trust_env": not self._is_local,
            }
            self._client = httpx2.Client(**self.connection, timeout=_SHORT_WAIT)
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise LorakitError(f"{url!r} is not a URL such as http://127.0.0.1:8000: {first_line(error)}.") from None

    def close(self) -> None:
        self._client.close()

    def models(self) -> list[str]:
        """The base, then its adapters."""
        with self.failures_explained():
            listed = _accepted(self._client.get("/v1/models")).json()["data"]
            base = str(listed[0]["id"])
            # An entry whose parent is null is one more name of the base.
            adapters = [str(model["id"]) for model in listed[1:] if model.get("parent", base) is not None]
        return [base, *adapters]

    def task_of(self, name: str) -> str | None:
        """None if the server does not say."""
        with self.failures_explained():
            listed = _accepted(self._client.get("/v1/models")).json()["data"]
            return next((model.get("task") for model in listed if model["id"] == name), None)

    @contextmanager
    def chat(self, body: dict[str, Any]) -> Iterator[httpx2.Response]:
        with ExitStack() as stack:
            with self.failures_explained():
                request = self._client.stream("POST", "/v1/chat/completions", json=body, timeout=_LONG_WAIT)
                response = _accepted(stack.enter_context(request))
            yield response

    def load(self, name: str, source: str | None) -> None:
        """Replaces any adapter of that name. Without a source, its files are read again."""
        if source and self._is_local and os.path.lexists(as_path(source)):
            source = str(as_path(source).absolute())  # the server has a working folder of its own
        self._administer("load_lora_adapter", {"lora_name": name, "lora_path": source, "load_inplace": True})

    def unload(self, name: str) -> None:
        self._administer("unload_lora_adapter", {"lora_name": name})

    def explain(self, request_id: str) -> str:
        with self.failures_explained():
            response = _accepted(self._client.get(f"/trace/{request_id}", headers=self._as_admin))
            return str(response.json()["explanation"])

    @contextmanager
    def failures_explained(self) -> Iterator[None]:
        try:
            yield
        except LorakitError:  # the server's own refusal, which may be a ValueError too
            raise
        except httpx2.HTTPError as error:
            raise LorakitError(f"No answer from {self.url}: {first_line(error)}. Is its server running?") from None
        except (ValueError, LookupError, TypeError):
            raise LorakitError(f"{self.url} does not answer as a lorakit server does. Check the address.") from None

    def _administer(self, route: str, body: dict[str, Any]) -> None:
        with self.failures_explained():
            _accepted(self._client.post(f"/v1/{route}", json=body, headers=self._as_admin, timeout=_LONG_WAIT))


def error_message(body: bytes | str) -> str | None:
    """That of an error in OpenAI's shape."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return None


def _bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _accepted(response: httpx2.Response) -> httpx2.Response:
    if response.is_success:
        return response
    if response.status_code == 401:
        raise LorakitError("The server's key is missing or wrong. Give it with --api-key or --admin-key.")
    message = error_message(response.read())
    if message in (None, response.reason_phrase):
        raise LorakitError(f"{response.url} answered {response.status_code} {response.reason_phrase}.")
    match response.json()["error"]:
        case {"prompt_tokens": int(prompt_tokens), "token_limit": int(limit)} if prompt_tokens > 0:
            raise ContextOverflowError(message, prompt_tokens=prompt_tokens, limit=limit)
    raise LorakitError(message)
