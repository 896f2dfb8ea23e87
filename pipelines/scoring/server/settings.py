"""The options of `xdeepfm serve`."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    url: str  # of the model
    allow: Sequence[str]
    wait: bool
    poll_seconds: float | None  # None lets each model's store decide
    token: str | None
    workers: int
    threads: int  # in each worker
    max_requests: int  # in flight in each worker: being read, queued or scored
    max_body_bytes: int
    log_url: str | None
    log_share: float
    shadow_url: str | None
    shadow_share: float
