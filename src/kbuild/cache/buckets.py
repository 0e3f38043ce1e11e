"""Opens the object store at a URL. S3 goes through boto3, so that it works wherever AWS's own tools do."""

from __future__ import annotations

import functools
import os
import re
import urllib.parse
from datetime import timedelta
from typing import Protocol

_CONNECT_SECONDS, _REQUEST_SECONDS = 2, 20
# As many as `Remote` has threads for lookups and for uploads.
_CONNECTIONS = 32
_WRONG_CREDENTIALS = re.compile(
    "SignatureDoesNotMatch|InvalidAccessKeyId|ExpiredToken|InvalidToken|AuthenticationFailed"
)
_FORBIDDEN, _NOT_FOUND, _CONFLICT, _PRECONDITION_FAILED, _NOT_IMPLEMENTED = 403, 404, 409, 412, 501


class Unusable(Exception):
    """Its text holds no secret, so it may be shown."""


class Bucket(Protocol):
    def get(self, name: str) -> bytes | None:
        """Returns the object, or None if there is none. Without the permission to list, a miss is "forbidden" too."""

    def create(self, name: str, content: bytes) -> bool:
        """Writes the object unless there is one, and tells whether it did."""


class _S3:
    def __init__(self, url: str) -> None:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import ProfileNotFound

        parts = urllib.parse.urlsplit(url)
        self._bucket, self._prefix = parts.hostname, urllib.parse.unquote(parts.path).strip("/")
        try:
            # AWS's command line reads this variable, and boto3 does not.
            session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        except ProfileNotFound as error:
            raise Unusable(error) from None
        config = Config(
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_REQUEST_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=_CONNECTIONS,
        )
        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y"):
            config = config.merge(Config(signature_version=UNSIGNED))
        elif session.get_credentials() is None:
            raise Unusable("there are no AWS credentials; for a public bucket, set AWS_SKIP_SIGNATURE=true")
        self._client = session.client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT"), config=config)

    def _place(self, name: str) -> dict[str, str | None]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}/{name}" if self._prefix else name}

    def get(self, name: str) -> bytes | None:
        try:
            return bytes(self._client.get_object(**self._place(name))["Body"].read())
        except self._client.exceptions.ClientError as error:
            code, status = error.response["Error"].get("Code", ""), error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status in (_FORBIDDEN, _NOT_FOUND) and code != "NoSuchBucket" and not _WRONG_CREDENTIALS.search(code):
                return None
            raise Unusable(code) from None

    def create(self, name: str, content: bytes) -> bool:
        try:
            self._client.put_object(**self._place(name), Body=content, IfNoneMatch="*")
        except self._client.exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status not in (_CONFLICT, _PRECONDITION_FAILED, _NOT_IMPLEMENTED):
                raise Unusable(error.response["Error"].get("Code", status)) from None
            # Some servers have no conditional writes. A race then only replaces one sound object with another.
            if status != _NOT_IMPLEMENTED or self.get(name) is not None:
                return False
            self._client.put_object(**self._place(name), Body=content)
        return True


@functools.cache
def _first_process() -> int:
    """The one that started obstore's threads. A forked child has their state without them, and would stall."""
    return os.getpid()


class _Other:
    """Google's and Azure's stores, and a folder, through obstore."""

    def __init__(self, url: str) -> None:
        from obstore import store

        if _first_process() != os.getpid():
            raise Unusable("this process was forked from one that used it; start workers with 'spawn'")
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


def at(url: str) -> Bucket:
    return _S3(url) if url.startswith("s3://") else _Other(url)
