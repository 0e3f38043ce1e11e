"""Opens the object store at a URL. For S3, boto3 says where it is and who asks, as it does for AWS's own tools."""

from __future__ import annotations

import functools
import os
import urllib.parse
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

_RETRIES: RetryConfig = {
    "max_retries": 1,
    "retry_timeout": timedelta(seconds=2),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=0.3), "base": 2},
}


class Unusable(Exception):
    """Its text holds no secret, so it may be shown."""


@functools.cache
def _first_process() -> int:
    """The one that started obstore's threads. A forked child has their state without them, and would stall."""
    return os.getpid()


def _configured_endpoint(session: Any) -> str | None:
    """None for Amazon's own, which obstore works out from the bucket's name."""
    from botocore import UNSIGNED
    from botocore.config import Config

    chosen, amazons = (
        session.client("s3", config=Config(signature_version=UNSIGNED, **options)).meta.endpoint_url
        for options in ({}, {"ignore_configured_endpoint_urls": True})
    )
    return None if chosen == amazons else str(chosen)


def _s3_settings() -> dict[str, Any]:
    """obstore's own AWS_REGION, AWS_ENDPOINT and AWS_SKIP_SIGNATURE win over the AWS files."""
    import boto3
    from botocore.exceptions import ProfileNotFound
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    except ProfileNotFound as error:
        raise Unusable(error) from None
    settings: dict[str, Any] = {"endpoint": os.environ.get("AWS_ENDPOINT") or _configured_endpoint(session)}
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y"):
        settings["region"] = session.region_name
    elif session.get_credentials() is None:
        raise Unusable("there are no AWS credentials; for a public bucket, set AWS_SKIP_SIGNATURE=true")
    else:
        settings["credential_provider"] = Boto3CredentialProvider(session)
    return {name: value for name, value in settings.items() if value is not None}


def at(url: str) -> ObjectStore:
    from obstore import store

    if _first_process() != os.getpid():
        raise Unusable("this process was forked from one that used it; start workers with 'spawn'")
    if url.startswith("file://"):
        return store.LocalStore(urllib.parse.unquote(url.removeprefix("file://")), mkdir=True)
    settings = _s3_settings() if url.startswith("s3://") else {}
    endpoints = [settings.get("endpoint", ""), *(value for name, value in os.environ.items() if "ENDPOINT" in name)]
    allow_http = any(endpoint.startswith("http://") for endpoint in endpoints)
    return store.from_url(
        url,
        client_options={"timeout": "20s", "connect_timeout": "2s", "allow_http": allow_http},
        retry_config=_RETRIES,
        **settings,
    )
