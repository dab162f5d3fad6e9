"""One line for each request. It holds counts, and never text from a prompt or an answer."""

import json
import logging
import time
from urllib.parse import quote

from starlette.types import Scope

from lorakit.server.http.exchange import Exchange
from lorakit.server.service.protocol import Json

_log = logging.getLogger("lorakit.server")


def show_log() -> None:
    """For a process that is only a server."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("lorakit").setLevel(logging.INFO)


def log_request(scope: Scope, exchange: Exchange) -> None:
    if not _log.isEnabledFor(logging.INFO):
        return
    client = scope.get("client")
    fields = {
        "client": client[0] if client else None,
        "key": exchange.caller.name,
        **_about_answers(exchange),
    }
    known = {name: value for name, value in fields.items() if value is not None}
    # Quoted, so that no name can forge a line or send escape codes to a terminal.
    details = " ".join(f"{name}={json.dumps(value)}" for name, value in known.items())
    seconds = time.time() - exchange.started
    method = scope["method"][:20]
    path = quote(scope["path"][:200])
    _log.info("%s %s %d %.3fs %s", method, path, exchange.status, seconds, details)


def _about_answers(exchange: Exchange) -> Json:
    if exchange.run is None:
        return {}
    ids = exchange.run.ids
    about: Json = {"id": ids[0], "model": exchange.run.model}
    if len(ids) > 1:
        about["answers"] = len(ids)
    done = [each.completion for each in exchange.finished]
    if not done:
        return about
    waits = [each.first_token_seconds for each in done if each.first_token_seconds is not None]
    return about | {
        "prompt_tokens": sum(each.prompt_tokens for each in done),
        "cached_tokens": sum(each.cached_tokens for each in done),
        "new_tokens": sum(len(each.token_ids) for each in done),
        "first_token_seconds": round(min(waits), 3) if waits else None,
        "finish": ",".join(sorted({each.finish_reason for each in done})),
    }
