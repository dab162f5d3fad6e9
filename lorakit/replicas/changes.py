"""The record of what admins have loaded and unloaded. The gateway keeps it, and every replica a copy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    revision: int
    name: str
    digest: bytes | None = None  # of what was loaded. None unloads, which leaves the name to the adapter folder
    source: str | None = None  # None for the files that replicas start with
    is_from_start: bool = False  # then a replica has read them already


@dataclass(frozen=True)
class Update:
    """Goes with every call, and brings a copy that has reached `since` up to the gateway's. It is usually empty."""

    since: int
    changes: tuple[Change, ...] = ()


@dataclass(frozen=True)
class Behind:
    """A replica's answer to a call whose update leaves a gap."""

    revision: int


class Record:
    """Holds only the last change to each name, so it grows with the adapters and not with time."""

    def __init__(self) -> None:
        self.revision = 0
        self.latest: dict[str, Change] = {}  # the oldest first

    def update(self, since: int | None = None) -> Update:
        if since is None:
            return Update(self.revision)
        return Update(since, tuple(change for change in self.latest.values() if change.revision > since))

    def merge(self, update: Update) -> list[Change] | Behind:
        """The changes that were new. Updates may come twice, and in any order."""
        if update.since > self.revision:
            return Behind(self.revision)
        new = [change for change in update.changes if change.revision > self.revision]
        for change in new:
            self.add(change)
        return new

    def add(self, change: Change) -> None:
        self.latest.pop(change.name, None)
        self.latest[change.name] = change
        self.revision = change.revision
