"""Text that grows at its end, and is handed out as it does."""


class Pieces(list[str]):
    """They are joined only when asked for, so adding one costs the same however long the text is."""

    _taken = 0

    def take(self) -> str:
        """The text since this was last asked for."""
        start = self._taken
        self._taken = len(self)
        return "".join(self[start:])

    def whole(self) -> str:
        return "".join(self)
