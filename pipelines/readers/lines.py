"""Text files as runs of lines, in pieces that can be read apart."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, TextIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import compression, failures, foreign
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.records import FileSplit, Problems, Records

FILE_SPLIT_BYTES = 64 * 2**20
BLOCK = 10**6  # characters that are decoded and parsed at a time: few enough to stay in the cache
HEAD = 2**18  # characters in which a header is looked for
NAMES_HEAD = 2**22  # characters from which `init` lists the columns of a file that has no header
MAX_LINE = 2**20
MAX_RECORD_LINES = 1000
BOM = "\ufeff"
UNDECODABLE = "\uffff"  # a non-character, so no real text holds it

codecs.register_error("xdeepfm", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


@dataclass
class Lines:
    raw: pa.ChunkedArray  # each with its "\n", so that a chunk's bytes are a file for pyarrow
    first_bytes: np.ndarray
    numbers: np.ndarray  # from 0 at the start of the run
    count: int  # with the lines that were dropped
    absent: set[str]  # characters that no line holds, which `containing` need not look for

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def text(self) -> pa.Array:
        return pc.ascii_rtrim(self.raw, "\n").combine_chunks()

    def keep(self, mask: np.ndarray) -> "Lines":
        if mask.all():
            return self
        # Arrow's own filter would copy every chunk to drop one line.
        masks = np.split(mask, np.cumsum([len(chunk) for chunk in self.raw.chunks])[:-1])
        chunks = [
            chunk if kept.all() else chunk.filter(kept)
            for chunk, kept in zip(self.raw.chunks, masks, strict=True)
            if kept.any()
        ]
        raw = pa.chunked_array(chunks, pa.string())
        return Lines(raw, self.first_bytes[mask], self.numbers[mask], self.count, self.absent)

    def where(self, pattern: str) -> np.ndarray:
        return matches(self.text, pattern)

    def containing(self, character: str) -> np.ndarray:
        if character in self.absent:
            return np.zeros(len(self), bool)
        return matches(self.raw, escape(character))

    def may_start_with(self, characters: str) -> np.ndarray:
        """A quick sieve, by each line's first byte."""
        allowed = bytes(byte in characters.encode() for byte in range(256))
        return np.frombuffer(bytearray(self.first_bytes).translate(allowed), bool)

    def records(self, encoding: str) -> Records:
        """Rows with no columns yet, and the problems that any text format can have."""
        problems = Problems()
        problems.add(
            np.flatnonzero(self.containing(UNDECODABLE)),
            f"not valid {encoding} text. Save the file as UTF-8, or set data.encoding",
        )
        return Records({}, self.numbers, self.count, problems, self.raw)


def matches(text: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def escape(text: str) -> str:
    """For Arrow's regular expressions, within brackets or outside them."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def joined(lines: pa.Array) -> pa.Buffer:
    """The lines' bytes end to end, with no copy."""
    _, offsets, content = lines.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[lines.offset, lines.offset + len(lines)]]
    return content[start:stop]


def can_seek(url: str, encoding: str) -> bool:
    """Whether the start of a line can be found from any byte."""
    return not compression.codec_of(url) and "\n".encode(encoding) == b"\n"


def split_by_bytes(file: File, encoding: str) -> list[FileSplit]:
    if file.size <= FILE_SPLIT_BYTES or not can_seek(file.url, encoding):
        return [FileSplit(file.url)]
    with failures.reading(file.url), storage.open_file(file.url) as stream:
        if b"\n" not in stream.read(MAX_LINE):  # lines end in a bare carriage return
            return [FileSplit(file.url)]
    count = -(-file.size // FILE_SPLIT_BYTES)
    return [
        FileSplit(file.url, file.size * i // count, file.size * (i + 1) // count)
        for i in range(count)
    ]


def head(url: str, encoding: str) -> list[str]:
    """A file's first lines."""
    run = next(read_lines(FileSplit(url), encoding, HEAD), None)
    if run is None:
        return []
    lines = "".join(str(joined(chunk), "utf-8") for chunk in run.raw.chunks).split("\n")[:-1]
    if "\0" in lines[0] or UNDECODABLE in lines[0] or lines[0].startswith("PAR1"):
        with _open_bytes(FileSplit(url)) as stream:
            foreign.refuse_binary(url, stream.read(foreign.START_BYTES))
    if "\0" in lines[0]:
        raise UserError(f"{url} is not {encoding} text. Check data.format and data.encoding.")
    return lines


def lines_for_names(url: str, encoding: str) -> Lines:
    run = next(read_lines(FileSplit(url), encoding, NAMES_HEAD), None)
    if run is None:
        raise UserError(f"{url} is empty.")
    return run


def read_lines(
    file_split: FileSplit, encoding: str, size: int = 0, quoted: bool = False
) -> Iterator[Lines]:
    """The piece in runs of about `size` characters. If `quoted`, a run ends outside quotes."""
    with _open(file_split, encoding) as stream:
        # Not a loop with a variable, which would hold each run while its reader filters it.
        yield from iter(
            lambda: _read_run(stream, file_split.url, size or FILE_SPLIT_BYTES, quoted), None
        )


def _read_run(stream: TextIO, url: str, size: int, quoted: bool) -> Lines | None:
    parts: list[tuple[pa.Array, np.ndarray]] = []
    absent = {'"', "\\", "\0", BOM, UNDECODABLE}
    for block in _blocks(stream, size, quoted):
        text = block if parts else block.removeprefix(BOM)
        absent = {character for character in absent if character not in text}
        parts.append(_split_lines(text, url))
    if not parts:
        return None
    chunks, first_bytes = zip(*parts, strict=True)
    raw = pa.chunked_array(chunks)
    return Lines(raw, np.concatenate(first_bytes), np.arange(len(raw)), len(raw), absent)


def _blocks(stream: TextIO, size: int, quoted: bool) -> Iterator[str]:
    """Whole lines, up to the one that passes `size` characters or that closes a quote after it."""
    quotes = 0
    while size >= 0 and (block := stream.read(min(size, BLOCK)) + stream.readline(MAX_LINE + 1)):
        size -= len(block)
        if quoted and '"' in block:  # numpy counts ten times as fast as `str.count`
            quotes += int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord('"')))
        yield block
    rest: list[str] = []
    while quotes % 2 and len(rest) < MAX_RECORD_LINES and (line := stream.readline(MAX_LINE + 1)):
        quotes += line.count('"')
        rest.append(line)
    if rest:
        yield "".join(rest)


def _split_lines(text: str, url: str) -> tuple[pa.Array, np.ndarray]:
    """The lines, and the first byte of each."""
    content = joined(pa.array([text if text.endswith("\n") else text + "\n"], pa.string()))
    codes = np.frombuffer(content, np.uint8)
    is_start = np.empty(len(codes) + 1, bool)
    is_start[0] = True
    np.equal(codes, ord("\n"), out=is_start[1:])
    offsets = np.flatnonzero(is_start)
    if len(content) > MAX_LINE and np.diff(offsets).max() > MAX_LINE + 1:
        raise UserError(f"{url} has a line of over {MAX_LINE:,} bytes, which is the limit.")
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), content]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers), codes.take(offsets[:-1])


@contextlib.contextmanager
def _open(file_split: FileSplit, encoding: str) -> Iterator[TextIO]:
    with _open_bytes(file_split) as stream:
        yield io.TextIOWrapper(stream, encoding, errors="xdeepfm")


@contextlib.contextmanager
def _open_bytes(file_split: FileSplit) -> Iterator[IO[bytes]]:
    """A line belongs to the piece in which the line before it ends."""
    damage = (UnicodeError, *compression.DAMAGE)
    with failures.reading(file_split.url, *damage), storage.open_file(file_split.url) as file:
        if file_split.stop is None:
            with compression.decompressed(file, file_split.url) as stream:
                yield stream
            return
        file.seek(file_split.stop)
        stop = file_split.stop + len(file.readline(MAX_LINE + 2))
        file.seek(file_split.start)
        if file_split.start:
            file.readline(stop - file_split.start)
        yield pa.PythonFile(file, "r").get_stream(file.tell(), stop - file.tell())
