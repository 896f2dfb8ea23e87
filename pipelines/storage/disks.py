"""Explains a write that a local disk has no room for, or does not take."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

from xdeepfm.configs.errors import JobError, UserError

_REMEDIES = {
    errno.ENOSPC: "Free some space on that disk",
    errno.EDQUOT: "Free some space or raise your quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
    errno.EROFS: "Mount that disk for writing",
}
# `tempfile` raises this when it can write to none of the usual folders.
_NO_TEMPORARY_FOLDER = "No usable temporary directory"


def disk_error(error: BaseException) -> OSError | None:
    """Returns the disk's own error, which torch buries under another and the JVM sends as text."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, UserError):
        if isinstance(cause, OSError) and cause.errno in _REMEDIES:
            return cause
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, UserError):
        return None
    numbers = (number for number in _REMEDIES if os.strerror(number) in str(error))
    return next((OSError(number, os.strerror(number)) for number in numbers), None)


def cannot_write(place: str, error: OSError, alternative: str = "") -> JobError:
    assert error.errno is not None
    remedy = _REMEDIES[error.errno] + (f", or {alternative}" if alternative else "")
    return JobError(
        f"Cannot write {place}: {os.strerror(error.errno)}. {remedy}, and run the same command "
        "again."
    )


@contextlib.contextmanager
def naming_full_disks(purpose: str = "a file") -> Iterator[None]:
    """Explains a failed write in the temporary folder. `storage.writing` explains all others."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FileNotFoundError) and _NO_TEMPORARY_FOLDER in str(error):
            raise JobError(
                f"{error.strerror}. Free some space in one of them, or set TMPDIR to a folder on "
                "another disk, and run the same command again."
            ) from None
        if (cause := disk_error(error)) is None:
            raise
        folder = tempfile.gettempdir()
        if cause.filename and not str(cause.filename).startswith(folder + os.sep):
            raise cannot_write(str(cause.filename), cause) from None
        place = str(cause.filename or f"{purpose} in the temporary folder {folder}")
        raise cannot_write(place, cause, "set TMPDIR to a folder on another disk") from None
