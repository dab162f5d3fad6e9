"""What a request may cost, checked before the costly work. docs/server.md states these."""

from dataclasses import dataclass
from itertools import accumulate

from starlette.exceptions import HTTPException

MOST_BODY_BYTES = 64 * 2**20  # room for photos, in base64
MOST_BYTES_HELD = 4 * MOST_BODY_BYTES  # of all bodies and fetched images together
MOST_NESTING = 64
MOST_VALUES = 500_000
MOST_COPIES = 128
MOST_ANSWERS = 256  # prompts times copies
MOST_ALTERNATIVES = 20
MOST_CHARACTERS_TO_TOKENIZE = 2**20
MOST_IMAGE_COPIES = 64  # each answer decodes and holds its own
FETCH_SECONDS = 10.0
STALL_SECONDS = 30.0  # for which a client may send nothing of its body, or read nothing of its reply

_DEPTH_CHANGE = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGE)


@dataclass
class Capacity:
    """Shared by all requests, on the event loop alone."""

    limit: int
    what: str
    used: int = 0

    def take(self, amount: int) -> None:
        # An idle server takes anything, or a large request would be told to retry for ever.
        if self.used and self.used + amount > self.limit:
            message = f"The server is at its limit of {self.limit} {self.what}. Try again shortly."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.used += amount

    def give_back(self, amount: int) -> None:
        self.used -= amount


def check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MOST_BODY_BYTES // 2**20} MiB.")


def check_structure(body: bytes) -> None:
    """Without parsing it, which for many small values takes thirty times the body's size in memory."""
    if b"\0" in body[:4]:  # UTF-16 and UTF-32, which Python's parser would take
        raise HTTPException(400, "The body must be JSON in UTF-8.")
    too_many = HTTPException(413, f"The body holds more than the limit of {MOST_VALUES:,} JSON values.")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MOST_VALUES:  # a key and its value have four
        raise too_many
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(None, _NOT_BRACKETS)
    if outside_strings.count(b",") + len(brackets) // 2 > MOST_VALUES:
        raise too_many
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > MOST_NESTING:
        raise HTTPException(400, f"The body is nested more deeply than the limit of {MOST_NESTING} levels.")
