"""Reads a request's JSON, and refuses one that is too large or too deep as soon as that shows."""

import asyncio
import json
import operator
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

MAX_DEPTH = 20  # of objects and arrays
READ_SECONDS = 10
BYTES_PER_CONTAINER = 16  # of the limit on the body, for each object or array that it may hold
MAX_ITEMS = 100_000  # of one array or object. A feature takes 10,000
MAX_TEXT = 2**20  # characters of one string, as in a line of a file
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int32)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class Nesting:
    """Follows the objects and arrays of JSON that comes in pieces. Those in text do not count."""

    def __init__(self) -> None:
        self.deepest = self.containers = self._depth = self._quotes = 0
        self._escape = b""  # a backslash whose character is in the next piece

    def add(self, file_split: bytes) -> None:
        file_split, self._escape = self._escape + file_split, b""
        if b"\\" in file_split:
            file_split = file_split.replace(b"\\\\", b"").replace(b'\\"', b"_")
            self._escape = b"\\" if file_split.endswith(b"\\") else b""
        # Two quotes in a row change no bracket's being within a string.
        marks = np.frombuffer(
            file_split.translate(None, _OTHER_BYTES).replace(b'""', b""), np.uint8
        )
        if len(marks):
            quotes = self._quotes + np.cumsum(marks == ord('"'))
            steps = _STEPS[marks] * (quotes % 2 == 0)
            depths = self._depth + np.cumsum(steps)
            self.containers += int(np.count_nonzero(steps > 0))
            self._quotes, self._depth = int(quotes[-1]), int(depths[-1])
            self.deepest = max(self.deepest, int(depths.max()))


async def read_body(request: Request, most_bytes: int) -> bytearray:
    too_large = HTTPException(413, f"The body is over the limit of {most_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"The body has the encoding {encoding!r}. Send plain JSON.")
    body, nesting = bytearray(), Nesting()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for file_split in request.stream():
                body += file_split
                if len(body) > most_bytes:
                    raise too_large
                nesting.add(file_split)
                if nesting.deepest > MAX_DEPTH:
                    raise HTTPException(400, f"The body is nested over {MAX_DEPTH} deep.")
                if nesting.containers > (most := most_bytes // BYTES_PER_CONTAINER):
                    raise HTTPException(
                        413, f"The body is over the limit of {most:,} objects and arrays."
                    )
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {READ_SECONDS} s.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The connection closed before the body had arrived.") from None
    return body


def parse_object(body: bytearray) -> dict[str, Any]:
    check = _with_short_values if len(body) > 2 * MAX_ITEMS else None  # or none can be too long
    try:
        content = json.loads(body.decode("utf-8-sig"), object_hook=check)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(content, dict):
        raise HTTPException(400, 'The body must be a JSON object, as in {"rows": [...]}.')
    return content


def _with_short_values(members: dict[str, Any]) -> dict[str, Any]:
    """A feature would refuse such a value too, but only after seconds spent converting it."""
    if max(map(operator.length_hint, members.values()), default=0) > MAX_ITEMS:
        for key, value in members.items():
            most, unit = (
                (MAX_TEXT, "characters") if isinstance(value, str) else (MAX_ITEMS, "items")
            )
            if operator.length_hint(value) > most:
                raise HTTPException(
                    422, f"{key[:60]!r} has {len(value):,} {unit}, and the limit is {most:,}."
                )
    return members
