"""One compile's result, and its form as a single checked and optionally signed object."""

from __future__ import annotations

import hashlib
import hmac
import itertools
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from kbuild.cache import versions
from kbuild.cache.evidence import StoredEvidence
from kbuild.system.files import digest

STEP = ".step"  # the result of one step of a compile, whose key covers all that it rests on
SUFFIXES = (".cubin", ".ptx", ".o", STEP)
_KEY = re.compile(r"[0-9a-f]{64}")
_FIELD_TYPES = [str, str, str, str, bool, str, dict, str, str, float, str]
LARGEST = 1 << 30


class Record(NamedTuple):
    """What a result rests on beyond its key."""

    key: str
    recipe: str  # the key less the toolchain's identity, for machines that have no compiler
    suffix: str
    output: str  # digest
    ok: bool
    log: str
    inputs: dict[str, str]  # the project's files that the compiler read, with their digests
    system: str  # the digest of the rest of its evidence, which many results share
    visible: str  # as `StoredEvidence` has it
    signatures: str = ""  # of a cubin's kernels; a record need not have them
    seconds: float = 0.0  # that it took to make

    def to_json(self) -> list[Any]:
        *fields, signatures, seconds = self
        return [*fields, float(seconds), signatures]

    @classmethod
    def from_json(cls, value: Any) -> Record:
        """Raises ValueError, also for names that could lead outside the cache. A stored record may lack signatures."""
        if not isinstance(value, list) or list(map(type, [*value, ""][: len(_FIELD_TYPES)])) != _FIELD_TYPES:
            raise ValueError("not a record")
        stored: list[Any] = [*value, ""][: len(_FIELD_TYPES)]
        *fields, seconds, signatures = stored
        record = cls._make([*fields, signatures, seconds])
        if record.suffix not in SUFFIXES or not all(map(_KEY.fullmatch, (record.key, record.recipe, record.system))):
            raise ValueError("not a record")
        return record


class Item(NamedTuple):
    record: Record
    output: bytes
    system: bytes

    @property
    def evidence(self) -> StoredEvidence:
        return StoredEvidence(self.record.inputs, self.system, self.record.visible)


class Stored(NamedTuple):
    """An output of several parts."""

    facts: dict[str, Any]  # as JSON
    parts: Sequence[bytes] = ()

    def packed(self) -> bytes:
        return b"".join([json.dumps([self.facts, [len(part) for part in self.parts]]).encode(), b"\n", *self.parts])

    @classmethod
    def unpacked(cls, output: bytes) -> Stored:
        """Raises ValueError or TypeError."""
        header, _, rest = output.partition(b"\n")
        facts, sizes = json.loads(header)
        ends = list(itertools.accumulate(sizes))
        return cls(dict(facts), [rest[start:end] for start, end in zip([0, *ends], ends, strict=False)])


def _signature(body: bytes, secret: bytes | None) -> bytes:
    return hmac.new(secret, body, hashlib.sha256).hexdigest().encode() if secret else b"unsigned"


def pack(item: Item, secret: bytes | None) -> bytes:
    body = zlib.compress(b"\n".join([json.dumps(item.record.to_json()).encode(), item.system, item.output]), 1)
    return b"\n".join([versions.RESULTS.encode(), _signature(body, secret), body])


def unpack(packed: bytes, secret: bytes | None) -> Item:
    """Raises ValueError if it is damaged or, given a secret, not signed with it."""
    kind, signature, body = packed.split(b"\n", 2)
    if kind != versions.RESULTS.encode():
        raise ValueError("another format")
    if secret and not hmac.compare_digest(signature, _signature(body, secret)):
        raise ValueError("not signed with this secret")
    try:
        inflater = zlib.decompressobj()
        header, system, output = inflater.decompress(body, LARGEST).split(b"\n", 2)
        record = Record.from_json(json.loads(header))
    except (zlib.error, RecursionError):
        raise ValueError("damaged") from None
    if not inflater.eof or digest(output) != record.output or digest(system) != record.system:
        raise ValueError("damaged")
    return Item(record, output, system)
