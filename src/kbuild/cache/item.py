"""Defines a cache entry, and packs it into a single checksummed and optionally signed object."""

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

STEP = ".step"  # the suffix for the result of one step of a compile, whose key covers all of its inputs
SUFFIXES = (".cubin", ".ptx", ".o", STEP)
_KEY = re.compile(r"[0-9a-f]{64}")
# The types of a record's fields, in their stored order.
_FIELD_TYPES = [str, str, str, str, bool, str, dict, str, str, float, str]
MAX_BYTES = 1 << 30


class Record(NamedTuple):
    """Describes a cached result, and lists the inputs that its key does not cover."""

    key: str
    recipe: str  # the key less the toolchain's identity, for machines that have no compiler
    suffix: str
    output: str  # the output's digest
    ok: bool  # the compile succeeded
    log: str
    inputs: dict[str, str]  # the project's files that the compiler read, with their digests
    system: str  # the digest of the rest of its evidence, which many results share
    visible: str  # see `StoredEvidence.visible`
    signatures: str = ""  # the signatures of a cubin's kernels; a record need not have them
    seconds: float = 0.0  # how long the compile took

    def to_json(self) -> list[Any]:
        """Returns the fields as a list. The signatures come last, since a stored record may lack them."""
        *fields, signatures, seconds = self
        return [*fields, float(seconds), signatures]

    @classmethod
    def from_json(cls, value: Any) -> Record:
        """Parses a stored record. Raises ValueError if it is malformed, or has a name that could leave the cache."""
        if not isinstance(value, list):
            raise ValueError("not a record")
        # The empty string stands in for missing signatures. Any further fields are ignored.
        stored: list[Any] = [*value, ""][: len(_FIELD_TYPES)]
        if list(map(type, stored)) != _FIELD_TYPES:
            raise ValueError("not a record")
        *fields, seconds, signatures = stored
        record = cls._make([*fields, signatures, seconds])
        if record.suffix not in SUFFIXES or not all(map(_KEY.fullmatch, (record.key, record.recipe, record.system))):
            raise ValueError("not a record")
        return record


class Item(NamedTuple):
    """Holds one cache entry: its record, its output, and the packed evidence that `Record.system` is the digest of."""

    record: Record
    output: bytes
    system: bytes

    @property
    def evidence(self) -> StoredEvidence:
        return StoredEvidence(self.record.inputs, self.system, self.record.visible)


class MultipartOutput(NamedTuple):
    """Holds an output that has several parts, such as what a step printed and the files that it wrote."""

    facts: dict[str, Any]  # metadata, which must be JSON
    parts: Sequence[bytes] = ()

    def packed(self) -> bytes:
        """Returns a line of JSON with the facts and the size of each part, followed by the parts."""
        header = json.dumps([self.facts, [len(part) for part in self.parts]])
        return b"".join([header.encode(), b"\n", *self.parts])

    @classmethod
    def unpacked(cls, output: bytes) -> MultipartOutput:
        """Parses the result of `packed`. Raises ValueError or TypeError."""
        header, _, rest = output.partition(b"\n")
        facts, sizes = json.loads(header)
        ends = list(itertools.accumulate(sizes))
        return cls(dict(facts), [rest[start:end] for start, end in zip([0, *ends], ends, strict=False)])


def _signature(body: bytes, secret: bytes | None) -> bytes:
    return hmac.new(secret, body, hashlib.sha256).hexdigest().encode() if secret else b"unsigned"


def pack(item: Item, secret: bytes | None) -> bytes:
    """Serialises an item as its format's version, a signature and a compressed body, with a newline between them."""
    body = zlib.compress(b"\n".join([json.dumps(item.record.to_json()).encode(), item.system, item.output]), 1)
    return b"\n".join([versions.RESULTS.encode(), _signature(body, secret), body])


def unpack(packed: bytes, secret: bytes | None) -> Item:
    """Parses the result of `pack`. Raises ValueError if it is damaged or, given a secret, not signed with it."""
    version, signature, body = packed.split(b"\n", 2)
    if version != versions.RESULTS.encode():
        raise ValueError("another format")
    if secret and not hmac.compare_digest(signature, _signature(body, secret)):
        raise ValueError("not signed with this secret")
    try:
        inflater = zlib.decompressobj()
        header, system, output = inflater.decompress(body, MAX_BYTES).split(b"\n", 2)
        record = Record.from_json(json.loads(header))
    except (zlib.error, RecursionError):
        raise ValueError("damaged") from None
    if not inflater.eof or digest(output) != record.output or digest(system) != record.system:
        raise ValueError("damaged")
    return Item(record, output, system)
