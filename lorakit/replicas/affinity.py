"""Which replica a request should go to: one that has its adapter, then its prefix, unless that one is too busy."""

import hashlib
import random
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lorakit.display.wording import BASE
from lorakit.server.service.protocol import Job

# In bytes. Each is a quarter longer than the last, so a few dozen keys find any shared prefix to within a fifth.
_PREFIX_LENGTHS = [round(64 * 1.25**power) for power in range(40)]
# A replica is too busy once it runs this many answers more than the idlest, plus this share of the idlest's.
_SPILL_ANSWERS = 4
_SPILL_SHARE = 0.25
_MOST_ADAPTERS = 200_000
_MOST_PREFIXES = 500_000


@dataclass(frozen=True)
class RoutingKey:
    """What the router knows of a request: digests of its adapter, and of starts of its prompt."""

    adapter: bytes | None  # None if every replica has it
    prefixes: list[bytes]  # the shortest first
    answers: int = 1


ANYWHERE = RoutingKey(None, [], answers=0)


def routing_key_of(job: Job, base: str) -> RoutingKey:
    """From the prompt as it was sent, since only a replica can tokenise it. A wrong guess costs a hit, no more."""
    model = None if job.model in ("", BASE, base) else job.model
    names = sorted(model) if isinstance(model, dict) else [model]
    adapter = _digest(repr(names).encode()) if model else None

    text = repr(job.prompts[:1]).encode()
    chain = _digest(repr((model, job.settings.get("cache_salt"))).encode())
    prefixes = []
    for start, stop in pairwise([0, *_PREFIX_LENGTHS]):
        if stop > len(text):
            break
        chain = _digest(chain + text[start:stop])
        prefixes.append(chain)
    return RoutingKey(adapter, prefixes, len(job.prompts) * job.copies)


class Placement:
    """Remembers where requests went. That stands in for what replicas hold, so they need not report it."""

    def __init__(self) -> None:
        self._adapters = _Holders(_MOST_ADAPTERS)
        self._prefixes = _Holders(_MOST_PREFIXES)
        self._running: dict[str, tuple[str, int]] = {}  # each request's replica and number of answers
        self._load: Counter[str] = Counter()

    def choose(self, key: RoutingKey, replicas: Sequence[str]) -> str:
        if key is ANYWHERE:  # not the idlest, which may be idle because it is frozen
            return random.choice(replicas)
        least_load = min(self._load[each] for each in replicas)
        limit = least_load * (1 + _SPILL_SHARE) + _SPILL_ANSWERS
        free = [each for each in replicas if self._load[each] < limit]
        holders = [each for each in self._adapters.of(key.adapter) if each in free]
        candidates = holders or free
        for prefix in reversed(key.prefixes):
            sharers = self._prefixes.of(prefix)
            hits = [each for each in candidates if each in sharers]
            if hits:
                candidates = hits
                break
        if holders:  # the earliest, so that the copies made by spilling fall out of use
            return candidates[0]
        return min(candidates, key=lambda each: (self._load[each], random.random()))

    def start(self, request: str, key: RoutingKey, replica: str, replicas: Sequence[str]) -> None:
        """Starting a request again moves it."""
        self.finish(request)
        self._running[request] = replica, key.answers
        self._load[replica] += key.answers
        alive = set(replicas)
        if key.adapter:
            self._adapters.add(key.adapter, replica, alive)
        for prefix in key.prefixes:
            self._prefixes.add(prefix, replica, alive)

    def finish(self, request: str) -> None:
        if request in self._running:
            replica, answers = self._running.pop(request)
            self._load -= Counter({replica: answers})

    def replica_of(self, request: str) -> str | None:
        return self._running[request][0] if request in self._running else None


class _Holders:
    """The replicas that each key has been sent to, the earliest first. The least recently used keys are forgotten."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._replicas: OrderedDict[bytes | None, tuple[str, ...]] = OrderedDict()

    def of(self, key: bytes | None) -> tuple[str, ...]:
        return self._replicas.get(key, ())

    def add(self, key: bytes, replica: str, alive: set[str]) -> None:
        known = self._replicas.pop(key, ())
        if replica not in known:
            known = (*(each for each in known if each in alive), replica)
        self._replicas[key] = known
        if len(self._replicas) > self._limit:
            self._replicas.popitem(last=False)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
