"""The gateway and its replicas in one process. Only Ray is replaced: calls are pickled, and go to each in turn."""

import asyncio
import pickle
import sys
from contextlib import contextmanager
from importlib import import_module
from itertools import count, cycle
from types import SimpleNamespace
from unittest import mock

_USERS_OF_RAY = ("calls", "run", "service", "loopback", "replica")
_PARTS_OF_RAY = ("", ".exceptions", ".serve", ".serve._private", ".serve.exceptions", ".serve.handle", ".util.queue")


@contextmanager
def without_real_ray():
    """Gives the classes `Replica` and `ReplicaService`."""
    ray, numbers = mock.Mock(), count()
    for name in ("RayError", "RayActorError", "DeploymentUnavailableError"):
        setattr(ray, name, type(name, (Exception,), {}))
    ray.Queue = object
    ray.get_runtime_context().get_assigned_resources.return_value = {}
    ray.serve.get_replica_context = lambda: SimpleNamespace(replica_id=SimpleNamespace(unique_id=str(next(numbers))))
    stand_ins = {f"ray{part}": ray for part in _PARTS_OF_RAY}
    before = {name: sys.modules.pop(name, None) for name in [*stand_ins, *map(_full_name, _USERS_OF_RAY)]}
    sys.modules.update(stand_ins)
    try:
        yield import_module(_full_name("replica")).Replica, import_module(_full_name("service")).ReplicaService
    finally:
        for name, module in before.items():
            sys.modules.pop(name, None)
            if module:
                sys.modules[name] = module


def _full_name(module):
    return f"lorakit.replicas.{module}"


def _sent(value):
    return pickle.loads(pickle.dumps(value))


class Handle:
    """As much of Serve's `DeploymentHandle` as the gateway uses."""

    def __init__(self, replicas):
        self._replicas, self._turns = replicas, cycle(replicas)
        self.call = SimpleNamespace(remote=self._call)

    def options(self, method_name, stream):
        assert (method_name, stream) == ("run", True)
        return SimpleNamespace(remote=lambda *arguments, **named: _Stream(next(self._turns), arguments, named))

    def broadcast(self, method, *arguments):
        calls = [_call(getattr(replica, method), arguments, {}) for replica in self._replicas]
        return SimpleNamespace(results_async=lambda **options: asyncio.gather(*calls, **options))

    def _call(self, *arguments, **named):
        return _call(next(self._turns).call, arguments, named)


def _call(method, arguments, named):
    async def call():
        return _sent(await method(*_sent(arguments), **_sent(named)))

    return asyncio.create_task(call())


class _Stream:
    def __init__(self, replica, arguments, named):
        self._messages = replica.run(*_sent(arguments), **_sent(named))

    def __aiter__(self):
        return self

    async def __anext__(self):
        return _sent(await anext(self._messages))

    def cancel(self):
        self._closing = asyncio.create_task(self._messages.aclose())
