"""s3fs, with botocore's retries set to ride out an outage. Importing this needs the s3 extra.

These settings are on a subclass, so other code in the process keeps s3fs's own.
"""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import s3fs  # type: ignore[import-untyped]
from botocore import exceptions  # type: ignore[import-untyped]

from xdeepfm.configs.errors import JobError

log = logging.getLogger(__name__)
OUTAGE_SECONDS = 120
RETRY_SECONDS = 2

CREDENTIAL_ERRORS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
)
NETWORK_ERRORS = (exceptions.ConnectionError, *s3fs.core.S3_RETRYABLE_ERRORS)
_BUSY_STATUSES = {429, 500, 502, 503, 504}
_BUSY_CODES = {"ConditionalRequestConflict", "OperationAborted"}  # two writers met at one key


class RetryingS3FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    """A `retries` in the user's `config_kwargs` replaces the wait for an outage to end."""

    config_kwargs: dict[str, Any]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._waits_out_outages = "retries" not in self.config_kwargs
        # The legacy mode raises after its last attempt, before another handler can ask for more.
        self.config_kwargs = {"retries": {"mode": "standard"}, **self.config_kwargs}

    async def get_s3(self, bucket: str | None = None) -> Any:
        client = await super().get_s3(bucket)
        if self._waits_out_outages:  # `unique_id` makes this happen once for each client
            client.meta.events.register("needs-retry.s3", _retry_delay, unique_id=__name__)
        return client

    async def _cat_file(self, *args: Any, **kwargs: Any) -> Any:
        return await self._download(super()._cat_file, *args, **kwargs)

    async def _get_file(self, *args: Any, **kwargs: Any) -> Any:
        return await self._download(super()._get_file, *args, **kwargs)

    async def _download(
        self, method: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any
    ) -> Any:
        """s3fs asks again for a body that breaks off, except in a file over 50 MB, which it
        fetches in parallel parts."""
        for _ in range(self.retries - 1 if self._waits_out_outages else 0):
            with contextlib.suppress(*s3fs.core.S3_RETRYABLE_ERRORS):
                return await method(*args, **kwargs)
        return await method(*args, **kwargs)


FileSystem = RetryingS3FileSystem


def is_denied(error: Exception) -> bool:
    return isinstance(error, CREDENTIAL_ERRORS)


def is_unreachable(error: Exception) -> bool:
    return isinstance(error, NETWORK_ERRORS)


def _retry_delay(
    request_dict: dict[str, Any], response: Any, caught_exception: Exception | None, **_: Any
) -> float | None:
    """botocore calls this after each attempt, and tries again if it is given a delay.

    Its own settings count attempts and not seconds. With its random delays, and with timeouts that
    s3fs repeats in turn, no count both lasts through an outage and ends before the ranks time out.
    """
    fault = _transient_fault(response, caught_exception)
    if fault is None:
        return None
    context, url = request_dict["context"], request_dict["url"].partition("?")[0]
    if "failing_since" not in context:
        context["failing_since"] = time.monotonic()
        log.warning("Cannot reach %s, and will keep trying: %s", url, fault)
    if time.monotonic() - context["failing_since"] > OUTAGE_SECONDS:
        # Not an OSError, which s3fs would in places take for "no such file".
        raise JobError(f"{url} has been out of reach for {OUTAGE_SECONDS} seconds: {fault}")
    return RETRY_SECONDS


def _transient_fault(response: Any, error: Exception | None) -> str | None:
    """A network's or a server's fault, as opposed to an answer such as "no such file"."""
    if error is not None:
        return str(error) if isinstance(error, NETWORK_ERRORS) else None
    http, parsed = response
    details = parsed.get("Error", {})
    if http.status_code in _BUSY_STATUSES or details.get("Code") in _BUSY_CODES:
        return f"HTTP {http.status_code} {details.get('Message', '')}".strip()
    return None
