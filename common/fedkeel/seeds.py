"""Seeds that depend on what is being done, never on where or when."""

import hashlib


def derive(*parts: int | str) -> int:
    """A 63-bit seed for, say, (the run's seed, a version, a client, a purpose)."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()) >> 1
