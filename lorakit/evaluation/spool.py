"""A list that lives on disk once it is long, so that memory does not grow with the rows."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")
_MOST_BYTES_IN_MEMORY = 2**20


class Spool(Generic[_Item]):
    """Its file has no name, so the only pickles that it reads are its own."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._length = 0
        self._lock = threading.Lock()  # readers share the file's position
        for item in items:
            self.append(item)

    def append(self, item: _Item) -> None:
        pickled = pickle.dumps(item)
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            self._file.write(pickled)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[_Item]:
        position = 0
        for _ in range(self._length):
            with self._lock:
                self._file.seek(position)
                item = pickle.load(self._file)
                position = self._file.tell()
            yield item

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (list(self),)
