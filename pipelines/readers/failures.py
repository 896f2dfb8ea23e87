"""Tells a file that cannot be read from a read that may succeed when it is tried again."""

import contextlib
import errno
from collections.abc import Iterator

from xdeepfm.configs.errors import JobError, UserError

# By name, since not every system has them all.
_PASSING = {
    *("EIO", "EREMOTEIO", "ESTALE", "EAGAIN", "EBUSY", "EINTR", "EMFILE", "ENFILE", "ENOMEM"),
    *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH", "ENOTCONN", "ENOBUFS"),
}


def is_passing(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _PASSING


@contextlib.contextmanager
def reading(what: str, *damage: type[Exception]) -> Iterator[None]:
    """A passing failure is a JobError. Any other OSError, or one of `damage`, is a UserError."""
    failures: tuple[type[Exception], ...] = (OSError, *damage)
    try:
        yield
    except failures as error:
        if is_passing(error):
            raise JobError(f"Reading {what} failed, and may work if repeated: {error}") from error
        raise UserError(f"Cannot read {what}: {error}") from None
