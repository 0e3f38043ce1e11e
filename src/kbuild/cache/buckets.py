"""Opens the object store at a URL. S3 goes through boto3, so that it works wherever AWS's own tools do."""

from __future__ import annotations

import functools
import os
import re
import urllib.parse
from datetime import timedelta
from typing import Protocol

_CONNECT_SECONDS = 2
_REQUEST_SECONDS = 20
# One connection for each of the threads that `Remote` has for lookups and for uploads.
_CONNECTIONS = 32
_WRONG_CREDENTIALS = re.compile(
    "SignatureDoesNotMatch|InvalidAccessKeyId|ExpiredToken|InvalidToken|AuthenticationFailed"
)
_FORBIDDEN = 403
_NOT_FOUND = 404
_CONFLICT = 409
_PRECONDITION_FAILED = 412
_NOT_IMPLEMENTED = 501


class BucketError(Exception):
    """The bucket cannot be used. The message holds no secret, so it may be shown."""


class Bucket(Protocol):
    """Reads and creates named objects in an object store."""

    def get(self, name: str) -> bytes | None:
        """Returns the object, or None if there is none.

        A "forbidden" reply counts as a miss, since that is what a user without the permission to list gets for one.
        """

    def create(self, name: str, content: bytes) -> bool:
        """Writes the object unless it exists already, and tells whether it wrote it."""


def _is_misconfigured(error_code: str) -> bool:
    return error_code == "NoSuchBucket" or bool(_WRONG_CREDENTIALS.search(error_code))


class _S3Bucket:
    """Reaches an S3 bucket through boto3."""

    def __init__(self, url: str) -> None:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import ProfileNotFound

        parts = urllib.parse.urlsplit(url)
        self._bucket = parts.hostname
        self._prefix = urllib.parse.unquote(parts.path).strip("/")
        try:
            # AWS's command line reads this variable, and boto3 does not.
            session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        except ProfileNotFound as error:
            raise BucketError(error) from None
        config = Config(
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_REQUEST_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=_CONNECTIONS,
        )
        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y"):
            config = config.merge(Config(signature_version=UNSIGNED))
        elif session.get_credentials() is None:
            raise BucketError("there are no AWS credentials; for a public bucket, set AWS_SKIP_SIGNATURE=true")
        self._client = session.client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT"), config=config)

    def _object_arguments(self, name: str) -> dict[str, str | None]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}/{name}" if self._prefix else name}

    def get(self, name: str) -> bytes | None:
        try:
            return bytes(self._client.get_object(**self._object_arguments(name))["Body"].read())
        except self._client.exceptions.ClientError as error:
            code = error.response["Error"].get("Code", "")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status in (_FORBIDDEN, _NOT_FOUND) and not _is_misconfigured(code):
                return None
            raise BucketError(code) from None

    def create(self, name: str, content: bytes) -> bool:
        try:
            self._client.put_object(**self._object_arguments(name), Body=content, IfNoneMatch="*")
        except self._client.exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status not in (_CONFLICT, _PRECONDITION_FAILED, _NOT_IMPLEMENTED):
                raise BucketError(error.response["Error"].get("Code", status)) from None
            # Some servers have no conditional writes. A race then only replaces one sound object with another.
            if status != _NOT_IMPLEMENTED or self.get(name) is not None:
                return False
            self._client.put_object(**self._object_arguments(name), Body=content)
        return True


@functools.cache
def _obstore_process_id() -> int:
    """Returns the id of the process that first called this, which is the one that started obstore's threads.

    A forked child has the threads' state without the threads, and would stall.
    """
    return os.getpid()


class _ObstoreBucket:
    """Reaches Google Cloud Storage, Azure Blob Storage or a local folder through obstore."""

    def __init__(self, url: str) -> None:
        from obstore import store

        if _obstore_process_id() != os.getpid():
            raise BucketError("this process was forked from one that used it; start workers with 'spawn'")
        self._store: store.ObjectStore
        if url.startswith("file://"):
            self._store = store.LocalStore(urllib.parse.unquote(url.removeprefix("file://")), mkdir=True)
            return
        allow_http = any(value.startswith("http://") for name, value in os.environ.items() if "ENDPOINT" in name)
        self._store = store.from_url(
            url,
            client_options={
                "timeout": f"{_REQUEST_SECONDS}s",
                "connect_timeout": f"{_CONNECT_SECONDS}s",
                "allow_http": allow_http,
            },
            retry_config={
                "max_retries": 1,
                "retry_timeout": timedelta(seconds=2),
                "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=0.3), "base": 2},
            },
        )

    def get(self, name: str) -> bytes | None:
        from obstore.exceptions import PermissionDeniedError

        try:
            return bytes(self._store.get(name).bytes())
        except FileNotFoundError:
            return None
        except PermissionDeniedError as error:
            if _WRONG_CREDENTIALS.search(str(error)):
                raise
            return None

    def create(self, name: str, content: bytes) -> bool:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        try:
            self._store.put(name, content, mode="create", use_multipart=False)
        except (AlreadyExistsError, PreconditionError):
            return False
        return True


def open_bucket(url: str) -> Bucket:
    return _S3Bucket(url) if url.startswith("s3://") else _ObstoreBucket(url)
