"""Distinguishes an unreadable file from a transient failure, after which a retry may succeed."""

import contextlib
import errno
from collections.abc import Iterator

from xdeepfm.configs.errors import JobError, UserError

# Listed by name, since not every system defines them all.
_TRANSIENT_ERRNOS = {
    *("EIO", "EREMOTEIO", "ESTALE", "EAGAIN", "EBUSY", "EINTR", "EMFILE", "ENFILE", "ENOMEM"),
    *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH", "ENOTCONN", "ENOBUFS"),
}


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _TRANSIENT_ERRNOS


@contextlib.contextmanager
def reading(what: str, *damaged_file_errors: type[Exception]) -> Iterator[None]:
    """Raises JobError for a transient failure, and UserError for any other failure to read."""
    failures: tuple[type[Exception], ...] = (OSError, *damaged_file_errors)
    try:
        yield
    except failures as error:
        if is_transient(error):
            raise JobError(f"Reading {what} failed, and may work if repeated: {error}") from error
        raise UserError(f"Cannot read {what}: {error}") from None
