"""The error that users are shown without a traceback."""

import difflib
from collections.abc import Iterable

from xdeepfm.configs.secrets import redact


class UserError(Exception):
    """Bad configuration or input. The message says what was found and what to do."""

    status = 2


class JobError(UserError):
    """A failure with a known cause that lies outside the configuration and the input."""

    status = 1


class RefusedError(UserError):
    """A check refused a day's data, a model or a side table, and what is served stays."""

    status = 3


ERRORS = {kind.__name__: kind for kind in (UserError, JobError, RefusedError)}


def portable(error: UserError) -> UserError:
    """The error as one of `ERRORS`, which another process can raise again by name."""
    (kind,) = (kind for kind in ERRORS.values() if kind.status == error.status)
    return kind(redact(str(error)))


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or lists them if none is close."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(choices) > 30 else "."
    return f"Choose from: {', '.join(choices[:30])}{more}"
