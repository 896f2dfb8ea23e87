"""Where the package's messages go, and files for what other programs print."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, TextIO

from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import disks

WARNING = "Warning: "


class ConsoleHandler(logging.Handler):
    """Progress to stdout, and warnings to stderr or to another stream."""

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
    """Prints the package's messages, unless the program has set up logging for them."""
    logger = logging.getLogger("xdeepfm")
    # A handler alone proves nothing: importing FBGEMM gives the root logger one.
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
    """A local file to append to. A store cannot append, so it gets the file at the end."""
    path = storage.local_path(url)
    with contextlib.ExitStack() as stack:
        if path is None:
            with disks.naming_full_disks(f"a draft of {url}"):
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            stack.callback(upload, path, url)
        with storage.writing(url):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = stack.enter_context(open(path, "ab"))
        yield file


def upload(path: str, url: str) -> bool:
    """Returns whether it worked. An error would hide the message that the store is away."""
    with contextlib.suppress(Exception):
        storage.publish(path, url)
        return True
    return False
