"""Which adapters' weights are resident, under a bound. The least recently used go first, and never one in use.

A request holds its weights by reference, through a lease, and that is all there is to a pin: nothing
has to be counted down, so no path out of a request can forget to.
"""

import hashlib
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from lorakit.backends.protocol import PackedAdapter
from lorakit.base.batch import Terms
from lorakit.base.errors import AdapterError, LorakitError, log
from lorakit.base.events import AdapterEvent, EvictEvent, short
from lorakit.base.hooks import Hooks


@dataclass(eq=False)
class Weights:
    """One version of an adapter, resident or not."""

    name: str
    digest: bytes
    nbytes: int
    reload: Callable[[], PackedAdapter] | None  # None keeps it resident, outside the bound
    packed: PackedAdapter | None = None
    sees_images: bool = False  # it changes what a vision tower gives
    error: str | None = None  # why reloading it failed
    leases: "weakref.WeakSet[Lease]" = field(default_factory=weakref.WeakSet)


class Lease:
    """One request's hold on its adapter, or on those of its blend."""

    def __init__(self, terms: list[tuple[Weights, float]], request_id: str | None) -> None:
        # In an order that depends on content alone, since the sums' bits depend on the order.
        self.terms = sorted(terms, key=lambda term: (term[0].digest, term[1]))
        self.request_id = request_id
        self.active = False  # it has its room, and keeps it until the request ends
        self.waited_seconds = 0.0
        described = [(weights.digest, weight) for weights, weight in self.terms]
        is_plain = len(terms) == 1 and terms[0][1] == 1
        self.digest = terms[0][0].digest if is_plain else hashlib.sha256(repr(("blend", described)).encode()).digest()

    @property
    def packed(self) -> Terms:
        """As a backend takes them, once the lease is ready."""
        return tuple((weights.packed, weight) for weights, weight in self.terms)

    @property
    def sees_images(self) -> bool:
        return any(weights.sees_images for weights, _ in self.terms)

    @property
    def error(self) -> str | None:
        return next((weights.error for weights, _ in self.terms if weights.error), None)


class AdapterMemory:
    def __init__(self, limit: int, hooks: Hooks) -> None:
        self.limit = limit
        self.evictions = 0
        self._hooks = hooks
        # Those that count towards the bound, resident or on their way in. The least recently used is first.
        self._held: weakref.WeakKeyDictionary[Weights, None] = weakref.WeakKeyDictionary()
        self._changed = threading.Condition()

    def offer(self, weights: Weights, packed: PackedAdapter, request_id: str | None) -> None:
        """Keep weights that were just read, if that evicts nothing that a request is waiting for."""
        with self._changed:
            if weights.reload is None:
                weights.packed = weights.packed or packed
            elif weights in self._held or self._make_room(weights.nbytes, lambda other: bool(other.leases), request_id):
                weights.packed, weights.error = weights.packed or packed, None
                self._touch(weights)

    def lease(self, terms: list[tuple[Weights, float]], request_id: str | None) -> Lease:
        self.require_room({weights for weights, _ in terms})
        lease = Lease(terms, request_id)
        with self._changed:
            for weights, _ in terms:
                weights.leases.add(lease)
        return lease

    def require_room(self, together: set[Weights]) -> None:
        if (needed := sum(weights.nbytes for weights in together if weights.reload)) > self.limit:
            names = " with ".join(sorted(repr(weights.name) for weights in together))
            raise AdapterError(f"{names} needs {needed} bytes, and adapter_memory is {self.limit}. Raise it.")

    def activate(self, lease: Lease) -> Literal["ready", "loading", "full"]:
        """For the scheduler. Takes room for the lease if it can, and has what is missing read in the background."""
        needed = {weights for weights, _ in lease.terms if weights.reload}
        with self._changed:
            if not lease.active:
                missing = [weights for weights in needed if weights not in self._held]

                def in_use(other: Weights) -> bool:
                    return other in needed or any(holder.active for holder in other.leases)

                if missing and not self._make_room(sum(each.nbytes for each in missing), in_use, lease.request_id):
                    return "full"
                lease.active = True
                for weights in needed:
                    self._touch(weights)
                for weights in missing:
                    weights.error = None
                    threading.Thread(target=self._reload, args=(weights,), name="lorakit-loader").start()
            return "ready" if all(weights.packed for weights in needed) else "loading"

    def wait_for_loads(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait(seconds)

    def _touch(self, weights: Weights) -> None:
        self._held.pop(weights, None)
        self._held[weights] = None

    def _make_room(self, nbytes: int, spared: Callable[[Weights], bool], request_id: str | None) -> bool:
        """Evicts nothing unless that frees enough."""
        held = list(self._held)
        excess, victims = sum(weights.nbytes for weights in held) + nbytes - self.limit, []
        for weights in held:
            if excess > 0 and weights.packed and not spared(weights):
                victims.append(weights)
                excess -= weights.nbytes
        for weights in victims if excess <= 0 else ():
            weights.packed = None
            del self._held[weights]
            self.evictions += 1
            about = {"adapter": weights.name, "adapter_bytes": weights.nbytes, "request_id": request_id}
            self._hooks.emit(EvictEvent, cache="adapter", reason="full", **about)
        return excess <= 0

    def _reload(self, weights: Weights) -> None:
        assert weights.reload is not None
        started, packed, error = time.perf_counter(), None, None
        try:
            packed = weights.reload()
        except Exception as failure:  # whatever it is, the requests that wait must hear of it
            is_ours = isinstance(failure, LorakitError)
            log.warning("The adapter %r cannot be read again. %s", weights.name, failure, exc_info=not is_ours)
            # This becomes a completion's error, which a server's clients read.
            cause = failure.public_message if isinstance(failure, LorakitError) else "The log says why."
            error = f"The adapter {weights.name!r} was evicted, and cannot be read again. {cause}"
        seconds = time.perf_counter() - started
        with self._changed:
            weights.packed, weights.error = weights.packed or packed, None if weights.packed else error
            if weights.packed is None:
                del self._held[weights]
            else:
                self._hooks.emit(
                    AdapterEvent, adapter=weights.name, action="load", version=short(weights.digest), seconds=seconds
                )
            for lease in weights.leases:
                lease.waited_seconds += seconds * lease.active
            self._changed.notify_all()
