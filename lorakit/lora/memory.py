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
from lorakit.base.errors import AdapterError, Detail, LorakitError, first_line, log
from lorakit.base.events import AdapterEvent, EvictEvent, short
from lorakit.base.hooks import Hooks


@dataclass(eq=False)
class Weights:
    """The weights of one version of an adapter, resident or not."""

    name: str
    digest: bytes
    nbytes: int
    reload: Callable[[], PackedAdapter] | None  # None keeps it resident, outside the bound
    packed: PackedAdapter | None = None
    sees_images: bool = False  # it changes what a vision tower gives
    error: LorakitError | None = None  # why reloading it failed
    leases: "weakref.WeakSet[Lease]" = field(default_factory=weakref.WeakSet)


class Lease:
    """One request's hold on its adapter, or on those of its blend. Each term is weights and their factor."""

    def __init__(self, terms: list[tuple[Weights, float]], request_id: str | None) -> None:
        # In an order that depends on content alone, since the sums' bits depend on the order.
        self.terms = sorted(terms, key=lambda term: (term[0].digest, term[1]))
        self.request_id = request_id
        self.active = False  # its memory is reserved, until the request ends
        self.waited_seconds = 0.0
        self.digest = _digest_of(self.terms)

    @property
    def packed(self) -> Terms:
        """As a backend takes them, once the lease is ready."""
        return tuple((weights.packed, factor) for weights, factor in self.terms)

    @property
    def sees_images(self) -> bool:
        return any(weights.sees_images for weights, _ in self.terms)

    @property
    def error(self) -> LorakitError | None:
        return next((weights.error for weights, _ in self.terms if weights.error), None)


def _digest_of(terms: list[tuple[Weights, float]]) -> bytes:
    described = [(weights.digest, factor) for weights, factor in terms]
    first_digest, first_factor = described[0]
    if len(described) == 1 and first_factor == 1:
        return first_digest
    return hashlib.sha256(repr(("blend", described)).encode()).digest()


class AdapterMemory:
    def __init__(self, limit: int, hooks: Hooks) -> None:
        self.limit = limit
        self.evictions = 0
        self._hooks = hooks
        # Those that count towards the bound, resident or on their way in. The least recently used is first.
        self._held: weakref.WeakKeyDictionary[Weights, None] = weakref.WeakKeyDictionary()
        self._changed = threading.Condition()

    def keep_if_possible(self, weights: Weights, packed: PackedAdapter, request_id: str | None) -> None:
        """Keep weights that were just read, if that evicts nothing that a request is waiting for."""
        with self._changed:
            if weights.reload is None:
                weights.packed = weights.packed or packed
            elif weights in self._held or self._free(weights.nbytes, _is_leased, request_id):
                weights.packed = weights.packed or packed
                weights.error = None
                self._touch(weights)

    def lease(self, terms: list[tuple[Weights, float]], request_id: str | None) -> Lease:
        self.check_limit({weights for weights, _ in terms})
        lease = Lease(terms, request_id)
        with self._changed:
            for weights, _ in terms:
                weights.leases.add(lease)
        return lease

    def check_limit(self, together: set[Weights]) -> None:
        """Refuse weights that could never be resident at once."""
        needed = sum(weights.nbytes for weights in together if weights.reload)
        if needed > self.limit:
            names = " with ".join(sorted(repr(weights.name) for weights in together))
            raise AdapterError(f"{names} needs {needed} bytes, and adapter_memory is {self.limit}. Raise it.")

    def activate(self, lease: Lease) -> Literal["ready", "loading", "full"]:
        """For the scheduler. Reserves the lease's memory if it can, and has what is missing read in the background."""
        needed = {weights for weights, _ in lease.terms if weights.reload}
        with self._changed:
            if not lease.active and not self._reserve(lease, needed):
                return "full"
            return "ready" if all(weights.packed for weights in needed) else "loading"

    def wait_for_loads(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait(seconds)

    def _reserve(self, lease: Lease, needed: set[Weights]) -> bool:
        def is_in_use(other: Weights) -> bool:
            return other in needed or any(holder.active for holder in other.leases)

        missing = [weights for weights in needed if weights not in self._held]
        missing_bytes = sum(weights.nbytes for weights in missing)
        if missing and not self._free(missing_bytes, is_in_use, lease.request_id):
            return False
        lease.active = True
        for weights in needed:
            self._touch(weights)
        for weights in missing:
            weights.error = None
            threading.Thread(target=self._reload, args=(weights,), name="lorakit-loader").start()
        return True

    def _touch(self, weights: Weights) -> None:
        self._held.pop(weights, None)
        self._held[weights] = None

    def _free(self, nbytes: int, is_spared: Callable[[Weights], bool], request_id: str | None) -> bool:
        """Evict until so many more bytes fit. If they cannot be made to, nothing is evicted."""
        held = list(self._held)
        excess = sum(weights.nbytes for weights in held) + nbytes - self.limit
        victims = []
        for weights in held:
            if excess > 0 and weights.packed and not is_spared(weights):
                victims.append(weights)
                excess -= weights.nbytes
        if excess > 0:
            return False
        for weights in victims:
            self._evict(weights, request_id)
        return True

    def _evict(self, weights: Weights, request_id: str | None) -> None:
        weights.packed = None
        del self._held[weights]
        self.evictions += 1
        self._hooks.emit(
            EvictEvent,
            cache="adapter",
            reason="full",
            adapter=weights.name,
            adapter_bytes=weights.nbytes,
            request_id=request_id,
        )

    def _reload(self, weights: Weights) -> None:
        assert weights.reload is not None
        started = time.perf_counter()
        packed = error = None
        try:
            packed = weights.reload()
        except Exception as failure:  # whatever it is, the requests that wait must hear of it
            error = _reload_error(weights.name, failure)
        seconds = time.perf_counter() - started

        with self._changed:
            weights.packed = weights.packed or packed
            if weights.packed is None:
                weights.error = error
                del self._held[weights]
            else:
                weights.error = None
                version = short(weights.digest)
                self._hooks.emit(AdapterEvent, adapter=weights.name, action="load", version=version, seconds=seconds)
            for lease in weights.leases:
                if lease.active:
                    lease.waited_seconds += seconds
            self._changed.notify_all()


def _is_leased(weights: Weights) -> bool:
    return bool(weights.leases)


def _reload_error(name: str, failure: Exception) -> LorakitError:
    """Holds no traceback, whose frames would keep the tensors that were being read."""
    if isinstance(failure, LorakitError):
        cause = Detail(str(failure), public=failure.public_message)
    else:
        log.error("Reading an adapter again failed", exc_info=failure)
        cause = Detail(first_line(failure))
    return AdapterError(f"The adapter {name!r} was evicted, and cannot be read again. ", cause)
