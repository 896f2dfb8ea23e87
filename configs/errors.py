"""The errors that users see as one message, without a traceback. `status` is the exit status."""

import difflib
from collections.abc import Iterable

from xdeepfm.configs.secrets import redact


class UserError(Exception):
    """The configuration or the input is wrong. The message says what was found and what to do."""

    status = 2


class JobError(UserError):
    """The job failed for a known cause that is neither the configuration nor the input."""

    status = 1


class RefusedError(UserError):
    """A check refused a day's data, a model or a side table. What is served does not change."""

    status = 3


ERRORS = {kind.__name__: kind for kind in (UserError, JobError, RefusedError)}


def portable_error(error: UserError) -> UserError:
    """Returns the error as one of `ERRORS`, which another process can raise again by its name."""
    (kind,) = (kind for kind in ERRORS.values() if kind.status == error.status)
    return kind(redact(str(error)))


def nearest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest choice, or lists all if none is close."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(choices) > 30 else "."
    return f"Choose from: {', '.join(choices[:30])}{more}"
