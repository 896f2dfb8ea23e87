"""s3fs, configured to keep retrying through an outage. Importing this needs the s3 extra.

The settings are on a subclass, so other code in the process keeps s3fs's defaults.
"""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import s3fs  # type: ignore[import-untyped]
from botocore import exceptions  # type: ignore[import-untyped]

from xdeepfm.configs.errors import JobError

log = logging.getLogger(__name__)
OUTAGE_SECONDS = 120
RETRY_SECONDS = 2

_CREDENTIAL_ERRORS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
)
_NETWORK_ERRORS = (exceptions.ConnectionError, *s3fs.core.S3_RETRYABLE_ERRORS)
_BUSY_STATUSES = {429, 500, 502, 503, 504}
_BUSY_CODES = {"ConditionalRequestConflict", "OperationAborted"}  # two writers raced for one key


class FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    """Waits for an outage to end, unless the user sets botocore's `retries` in `config_kwargs`."""

    config_kwargs: dict[str, Any]
    max_concurrency: int
    put_file: Callable[..., None]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._waits_out_outages = "retries" not in self.config_kwargs
        # botocore's legacy mode raises after its last attempt, before `_retry_delay` is asked.
        self.config_kwargs = {"retries": {"mode": "standard"}, **self.config_kwargs}
        # s3fs retries a download that breaks off only if it uses one stream. Uploads stay parallel.
        self.put_file = functools.partial(self.put_file, max_concurrency=self.max_concurrency)
        self.max_concurrency = 1

    async def get_s3(self, bucket: str | None = None) -> Any:
        client = await super().get_s3(bucket)
        if self._waits_out_outages:  # `unique_id` registers the handler once for each client
            client.meta.events.register("needs-retry.s3", _retry_delay, unique_id=__name__)
        return client


def is_denied(error: Exception) -> bool:
    return isinstance(error, _CREDENTIAL_ERRORS)


def is_transient(error: Exception) -> bool:
    return isinstance(error, _NETWORK_ERRORS)


def _retry_delay(
    request_dict: dict[str, Any], response: Any, caught_exception: Exception | None, **_: Any
) -> float | None:
    """Returns the seconds that botocore should wait before another attempt, or None to stop.

    botocore's own settings count attempts, not seconds. Its delays are random and s3fs repeats
    timeouts on top, so no count both outlasts an outage and ends before the ranks time out.
    """
    fault = _transient_fault(response, caught_exception)
    if fault is None:
        return None
    context, url = request_dict["context"], request_dict["url"].partition("?")[0]
    if "failing_since" not in context:
        context["failing_since"] = time.monotonic()
        log.warning("Cannot reach %s, and will keep trying: %s", url, fault)
    if time.monotonic() - context["failing_since"] > OUTAGE_SECONDS:
        # This must not be an OSError, which s3fs sometimes treats as "no such file".
        raise JobError(f"{url} has been out of reach for {OUTAGE_SECONDS} seconds: {fault}")
    return RETRY_SECONDS


def _transient_fault(response: Any, error: Exception | None) -> str | None:
    """Describes a network or server fault. Returns None for an answer such as "no such file"."""
    if error is not None:
        return str(error) if is_transient(error) else None
    http, parsed = response
    details = parsed.get("Error", {})
    if http.status_code in _BUSY_STATUSES or details.get("Code") in _BUSY_CODES:
        return f"HTTP {http.status_code} {details.get('Message', '')}".strip()
    return None
