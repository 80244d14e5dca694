"""Dead letters in the group store's topic. A letter's number is the offset of its first message.

A letter too large for one message is a header with a `chunk_count`, followed by the chunks of its JSON. A job and
its replay write concurrently, so each has its own message keys.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from itertools import islice

import msgspec

from offsets.errors import StoreError
from offsets.kafka.cluster import Cluster
from offsets.kafka.journal import Journal
from offsets.kafka.producer import Sender
from offsets.model import DeadLetter, Range
from offsets.stores.group.records import split_into_chunks

# No job name contains a control character.
_CHUNK_KEY_PREFIX = b"\0"


class _Header(msgspec.Struct):
    chunk_count: int = 0


def send_letter(sender: Sender, topic: str, job: str, letter: DeadLetter) -> None:
    key, chunks = job.encode(), split_into_chunks(msgspec.json.encode(letter))
    if len(chunks) > 1:
        sender.send(topic, msgspec.json.encode(_Header(len(chunks))), key, 0)
        key = _CHUNK_KEY_PREFIX + key
    for chunk in chunks:
        sender.send(topic, chunk, key, 0)


def read_letters(cluster: Cluster, span: Range) -> Generator[DeadLetter, None, None]:
    with Journal(cluster, *span.source, span.start) as journal:
        for message in journal.messages(span.end):
            key, payload, number = message.key() or b"", message.value() or b"", message.offset() or 0
            if key.startswith(_CHUNK_KEY_PREFIX):
                continue
            if chunk_count := msgspec.json.decode(payload, type=_Header).chunk_count:
                payload = _read_chunks(cluster, span._replace(start=number), _CHUNK_KEY_PREFIX + key, chunk_count)
            yield replace(msgspec.json.decode(payload, type=DeadLetter), number=number)


def _read_chunks(cluster: Cluster, span: Range, key: bytes, chunk_count: int) -> bytes:
    # The chunks committed with their header, but may lie past the end of `span`.
    with Journal(cluster, *span.source, span.start) as journal:
        messages = (message for message in journal.messages(journal.end(settled=True)) if message.key() == key)
        chunks = [message.value() or b"" for message in islice(messages, chunk_count)]
    if len(chunks) < chunk_count:
        raise StoreError(
            f"Dead letter {span.start} in {span.topic} has {len(chunks)} of its {chunk_count} chunks. "
            "Check that the topic has cleanup.policy=delete and was not truncated."
        )
    return b"".join(chunks)
