"""What a parser makes of an answer's text."""

from typing import NamedTuple, Protocol


class ToolCall(NamedTuple):
    """A new call, with as much of its arguments as is certain. That may be none of them."""

    name: str
    arguments: str = ""  # JSON text


class MoreArguments(NamedTuple):
    """The next piece of the JSON text of the latest call's arguments."""

    text: str


class BrokenCall(NamedTuple):
    """The latest call's arguments end before they are whole. So it is no call, and is text after all."""

    text: str  # all of it, as the model wrote it


# What an answer is made of, in the order in which it was written. A string is text for the reader.
Part = str | ToolCall | MoreArguments | BrokenCall


class OutputParser(Protocol):
    """Splits one answer into parts as its text arrives. It sees only what follows the thought.

    A `ToolCall` is given once the name is whole and the arguments have begun, so that they can
    stream. Markup that fails or ends before that is text. If the arguments do, a `BrokenCall` follows.

    Joined up, the parts must not depend on where the text was cut. No text may be read again and
    again, since an answer arrives in as many pieces as it has tokens.
    """

    def push(self, text: str) -> list[Part]:
        """The parts that are now certain. What may yet become markup is held back."""

    def flush(self) -> list[Part]:
        """The rest, when the answer has ended.

        Arguments that were cut off are never closed, so that nobody can take them for whole ones.
        """
