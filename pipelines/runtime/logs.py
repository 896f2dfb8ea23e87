"""Sends xdeepfm's messages to the console, and opens log files for other programs' output."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, TextIO

from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage

WARNING = "Warning: "


class ConsoleHandler(logging.Handler):
    """Prints progress to stdout, and warnings to stderr or another stream, without secrets."""

    def __init__(self, warnings: TextIO | None = None) -> None:
        super().__init__()
        self.warnings = warnings

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(record.getMessage())
        if record.levelno >= logging.WARNING:
            print(WARNING + text, file=self.warnings or sys.stderr, flush=True)
        else:
            print(text, flush=True)


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger("xdeepfm").warning("%s", warning)


@contextlib.contextmanager
def progress_shown() -> Iterator[None]:
    """Prints xdeepfm's messages within the block, unless the program has configured logging."""
    logger = logging.getLogger("xdeepfm")
    # A handler alone does not show that logging was set up: importing FBGEMM adds one to the root.
    if logger.hasHandlers() and (logger.level or logger.isEnabledFor(logging.INFO)):
        yield
        return
    handler, level, propagate = ConsoleHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def log_file(url: str) -> Iterator[IO[bytes]]:
    """Yields a local file to append to. For a remote URL, the file is uploaded at the end."""
    path = storage.local_path(url)
    with contextlib.ExitStack() as stack:
        if path is None:
            with storage.naming_full_disks(f"a draft of {url}"):
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            stack.callback(upload, path, url)
        with storage.writing(url):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = stack.enter_context(open(path, "ab"))
        yield file


def upload(path: str, url: str) -> bool:
    """Uploads a log, and returns whether that worked. Raising would hide the job's own error."""
    with contextlib.suppress(Exception):
        storage.publish(path, url)
        return True
    return False
