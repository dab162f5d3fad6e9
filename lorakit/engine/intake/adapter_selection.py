"""From a request's `adapter=` to the versions that it will run on."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.base.events import TaskName
from lorakit.lora.memory import Lease
from lorakit.lora.reader import AdapterVersion
from lorakit.lora.registry import AdapterRegistry
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.text.tokenizer import ChatTokenizer

_MOST_IN_A_BLEND = 64

_check = Checker(RequestError)


@dataclass(frozen=True)
class AdapterSelection:
    adapter: str | dict[str, float] | None
    lease: Lease | None
    chat_tokenizer: ChatTokenizer
    vocabulary_size: int
    capabilities: Mapping[str | None, Capabilities]  # of each adapter by name, or of the base under None
    invocation: tuple[int, ...] = ()

    def require(self, task: TaskName) -> None:
        for name, capabilities in self.capabilities.items():
            capabilities.require(task, name)

    def start_in(self, prompt: list[int]) -> int | None:
        """The position from which the adapter acts, or None if it never does."""
        if self.lease is None:
            return None
        if not self.invocation:
            return 0
        invocation = list(self.invocation)
        for start in reversed(range(len(prompt) - len(invocation) + 1)):
            if prompt[start : start + len(invocation)] == invocation:
                return start
        return None


class AdapterSelector:
    """Lasts for one call, so that a swap cannot fall between two of its items."""

    def __init__(
        self, registry: AdapterRegistry, base: AdapterSelection, versions: Mapping[str, AdapterVersion] | None = None
    ) -> None:
        """`versions` are used in place of the registry's."""
        self._registry = registry
        self._base = base
        self._versions: dict[str, AdapterVersion] = dict(versions or {})

    def select(self, adapter: object, request_id: str | None) -> AdapterSelection:
        if adapter is None or self._registry.means_base(adapter):
            return self._base
        if isinstance(adapter, Mapping):
            return self._blend(adapter, request_id)
        if not isinstance(adapter, str):
            raise _check.refuse("adapter", "a name, or a dict from names to weights", adapter)
        version = self._resolve(adapter, request_id)
        lease = self._registry.memory.lease([(version.weights, 1.0)], request_id)
        return AdapterSelection(
            adapter,
            lease,
            version.chat_tokenizer,
            version.vocabulary_size,
            {adapter: version.capabilities},
            version.invocation,
        )

    def _blend(self, given: Mapping[object, object], request_id: str | None) -> AdapterSelection:
        _check.whole("The number of adapters in a blend", len(given), 1, _MOST_IN_A_BLEND)
        blend = {}
        for key, weight in given.items():
            name = _check.text("A name in a blend", key)
            blend[name] = _check.number(f"The weight of {name!r}", weight, -1e6, 1e6)
        # The base is under every adapter, so as a term it adds nothing.
        names = [name for name in blend if not self._registry.means_base(name)]
        if not names:
            return self._base
        versions = {name: self._resolve(name, request_id) for name in names}
        _check_blendable(versions)
        chat_tokenizer = next(iter(versions.values())).chat_tokenizer
        terms = [(versions[name].weights, blend[name]) for name in names if blend[name]]
        lease = self._registry.memory.lease(terms, request_id) if terms else None
        capabilities: dict[str | None, Capabilities] = {name: each.capabilities for name, each in versions.items()}
        return AdapterSelection(blend, lease, chat_tokenizer, self._base.vocabulary_size, capabilities)

    def _resolve(self, name: str, request_id: str | None) -> AdapterVersion:
        if name not in self._versions:
            self._versions[name] = self._registry.resolve(_check.text("adapter", name), request_id)
        return self._versions[name]


def _check_blendable(versions: dict[str, AdapterVersion]) -> None:
    for name, version in versions.items():
        if version.capabilities.head:
            raise RequestError(f"{name!r} is a classifier, with a head of its own, so cannot be blended. Use it alone.")
        if version.kinds:
            kind = version.kinds[0]
            raise RequestError(f"A blend takes plain LoRA and rsLoRA, and {name!r} has {kind}. Use it alone.")
    first, *others = (_chat_format(version.chat_tokenizer) for version in versions.values())
    if any(other != first for other in others):
        names = " and ".join(map(repr, versions))
        raise RequestError(f"{names} differ in tokenizer, chat template or end tokens, so cannot be blended.")


def _chat_format(chat_tokenizer: ChatTokenizer) -> object:
    return (
        id(chat_tokenizer.tokenizer),
        chat_tokenizer.template_in_use,
        chat_tokenizer.end_tokens,
    )
