"""The keys of the prefix cache. Each is a hash of all that a block's contents depend on."""

import hashlib
from array import array


def root_key(salt: str | None, long_rope: bool) -> bytes:
    """The parent of a sequence's first block.

    Each field is tagged and has a fixed length, so that no value of one can pass for another.
    """
    key = hashlib.sha256(b"root" + bytes([long_rope]))
    if salt is not None:
        key.update(b"salt" + hashlib.sha256(salt.encode()).digest())
    return key.digest()


def block_key(
    parent: bytes,
    tokens: list[int],
    adapter: tuple[bytes, int] | None,
    images: bytes,
) -> bytes:
    """`adapter` is a digest and the position from which it acts, for a block that it touches."""
    key = hashlib.sha256(b"block" + parent + b"tokens" + array("I", tokens).tobytes())
    if adapter is not None:
        digest, first_position = adapter
        key.update(b"adapter" + digest + first_position.to_bytes(8))
    if images:
        key.update(b"images" + hashlib.sha256(images).digest())
    return key.digest()
