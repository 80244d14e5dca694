"""Generation tokens. Those of one job share a prefix and sort in the order of their creation.

A job's first generation is a random token. Each later one is that token, a timestamp and random digits.
"""

from __future__ import annotations

import secrets
import time

_ROOT_LENGTH = 16
_TIMESTAMP_LENGTH = 12


def get_root_generation(generation: str) -> str:
    """The job's first generation. It distinguishes the job from another of the same name."""
    return generation[:_ROOT_LENGTH]


def create_next_generation(generation: str) -> str:
    """A token that sorts after `generation`, even if this host's clock is behind."""
    previous_ms = int(generation[_ROOT_LENGTH:][:_TIMESTAMP_LENGTH] or "0", 16)
    timestamp_ms = max(time.time_ns() // 1_000_000, previous_ms + 1)
    return f"{get_root_generation(generation)}{timestamp_ms:0{_TIMESTAMP_LENGTH}x}{secrets.token_hex(2)}"


def encode_generation(generation: str) -> int:
    """What distinguishes `generation` from the job's other generations, as a 63-bit number."""
    return int(generation[_ROOT_LENGTH:] or "0", 16)


def decode_generation(related_generation: str, encoded: int) -> str:
    """The inverse of `encode_generation`, given any generation of the same job."""
    return get_root_generation(related_generation) + (f"{encoded:016x}" if encoded else "")
