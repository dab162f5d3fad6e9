"""What happens inside an engine, as immutable records."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]
TaskName: TypeAlias = Literal["generate", "classify", "embed"]
EvictionReason: TypeAlias = Literal["full", "cleared"]
# The layers with full attention, those with a sliding window, and the recurrent ones.
GroupName: TypeAlias = Literal["kv", "window", "state"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    kind: ClassVar[str]
    step: int  # how many steps the engine had finished before it
    time: float  # seconds since the epoch, at its end
    request_id: str | None = None  # the `id` of the request's Completion
    adapter: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class AdmitEvent(Event):
    """A request got its blocks and starts to run, or runs again after a preemption."""

    kind: ClassVar[str] = "admit"
    resumed: bool
    prompt_token_ids: tuple[int, ...]
    cached_tokens: int
    reusable_tokens: int  # the most that could have been cached: whole blocks that need no logits
    missed_key: str | None  # of the first block that could have been cached and was not
    prefix_caching: bool
    scores_prompt: bool  # prompt_logprobs or mean pooling needs the outputs of the prompt's tokens
    adapter_version: str | None  # names the adapter's content
    salt: str | None  # a digest of cache_salt
    queue_seconds: float  # since it was submitted or preempted, less any wait for its adapter
    adapter_load_seconds: float  # reading its adapter: before it was submitted, or while it waited
    image_positions: tuple[int, ...] = ()  # the first token that depends on each image
    image_digests: tuple[str, ...] = ()  # of their pixels
    task: TaskName = "generate"
    # Tokens after the hit whose blocks were cached too, and what was missing to resume from there.
    stranded_tokens: int = 0
    lacking: GroupName | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class _SpanEvent(Event):
    seconds: float  # of the whole step, which it shared
    batch_requests: int
    batch_tokens: int
    kv_blocks_in_use: int
    kv_blocks_cached: int
    kv_blocks_total: int
    window_blocks_in_use: int = 0
    window_blocks_cached: int = 0
    state_slots_in_use: int = 0
    state_slots_cached: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class PrefillEvent(_SpanEvent):
    """The tokens from `start` to `stop` were computed: the prompt's, or any after a preemption."""

    kind: ClassVar[str] = "prefill"
    start: int
    stop: int
    reused_tokens: int  # from the cache, when it was last admitted
    computed_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodeEvent(_SpanEvent):
    """The answer's newest token, at `position`, was computed to get the next."""

    kind: ClassVar[str] = "decode"
    position: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftEvent(Event):
    """Tokens were guessed from `position` on, and checked in the step of the last decode event."""

    kind: ClassVar[str] = "draft"
    drafter: str
    position: int
    proposed: int
    accepted: int
    seconds: float  # of guessing for the whole batch, which is part of the step's


@dataclass(frozen=True, slots=True, kw_only=True)
class PreemptEvent(Event):
    """A request gave up its blocks and went back to the queue."""

    kind: ClassVar[str] = "preempt"
    tokens: int
    for_request_id: str  # which needed a block. It may be the same request


@dataclass(frozen=True, slots=True, kw_only=True)
class EvictEvent(Event):
    """Something left a cache. `request_id` needed the room that `owner_request_id` had."""

    kind: ClassVar[str] = "evict"
    cache: Literal["kv", "window", "state", "image", "adapter"]
    reason: EvictionReason
    owner_request_id: str | None = None
    block_keys: tuple[str, ...] = ()
    start: int = 0  # the blocks that went lay between these positions of its owner's tokens
    stop: int = 0
    adapter_bytes: int = 0
    image_key: str | None = None  # the `key` of the image event that made it
    image_bytes: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageEvent(Event):
    """A request needed a tile of an image, and `source` says where that came from."""

    kind: ClassVar[str] = "image"
    source: Literal["encoded", "image_cache", "prefix_cache"]
    image: int | None  # its index in the request. None is cross-attention's keys and values
    tile: int
    tiles: int
    key: str
    seconds: float  # of encoding, which is part of the step's


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterEvent(Event):
    kind: ClassVar[str] = "adapter"
    action: Literal["load", "replace", "unload"]
    version: str
    seconds: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class FinishEvent(Event):
    kind: ClassVar[str] = "finish"
    finish_reason: FinishReason
    error: str | None
    token_ids: tuple[int, ...]
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float | None
    total_seconds: float
    # `error` without this machine's paths, for a server's clients. It is not stored in a trace.
    public_error: str | None = field(default=None, repr=False, compare=False)


EVENT_TYPES: dict[str, type[Event]] = {
    event.kind: event
    for event in (
        AdmitEvent,
        PrefillEvent,
        DecodeEvent,
        DraftEvent,
        PreemptEvent,
        EvictEvent,
        ImageEvent,
        AdapterEvent,
        FinishEvent,
    )
}


def short(digest: bytes) -> str:
    """How events show a key, a version or a salt."""
    return digest[:8].hex()


def stored_fields(event: Event) -> dict[str, Any]:
    names = [each.name for each in fields(event) if each.name != "public_error"]
    return {name: getattr(event, name) for name in names}


def as_row(event: Event) -> dict[str, Any]:
    """The event as a trace file and a server give it."""
    return {"kind": event.kind, **stored_fields(event)}
