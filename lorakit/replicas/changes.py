"""The log of what admins have loaded and unloaded. The gateway keeps it, and every replica a copy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    revision: int
    name: str
    digest: bytes | None = None  # of the whole version. None unloads, which leaves the name to the adapter folder
    source: str | None = None  # None for the files that replicas start with
    is_from_start: bool = False  # then a replica has read them already


@dataclass(frozen=True)
class ChangeSet:
    """Goes with every call, and brings a copy that has reached `since` up to the gateway's log. Usually empty."""

    since: int
    changes: tuple[Change, ...] = ()


@dataclass(frozen=True)
class Behind:
    """A replica's answer to a call whose changes leave a gap."""

    revision: int


class ChangeLog:
    """Holds only the last change to each name, so it grows with the adapters and not with time."""

    def __init__(self) -> None:
        self.revision = 0
        self.latest: dict[str, Change] = {}  # the oldest first

    def since(self, revision: int | None = None) -> ChangeSet:
        """Without a revision, for a copy that is taken to be up to date. It will say so if it is behind."""
        if revision is None:
            return ChangeSet(self.revision)
        later = (change for change in self.latest.values() if change.revision > revision)
        return ChangeSet(revision, tuple(later))

    def merge(self, received: ChangeSet) -> list[Change] | Behind:
        """The changes that were new. Sets may come twice, and in any order."""
        if received.since > self.revision:
            return Behind(self.revision)
        new = [change for change in received.changes if change.revision > self.revision]
        for change in new:
            self.add(change)
        return new

    def add(self, change: Change) -> None:
        self.latest.pop(change.name, None)
        self.latest[change.name] = change
        self.revision = change.revision
