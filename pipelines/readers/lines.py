"""Opens a text file, or one split of it, and reads it as batches of UTF-8 lines."""

import codecs
import contextlib
import io
import lzma
import posixpath
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, cast

import fsspec.compression
import fsspec.utils
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.readers import failures, foreign
from xdeepfm.pipelines.readers.records import FileSplit, Problems, Records

FILE_SPLIT_BYTES = 64 * 2**20
BATCH_CHARACTERS = 2**21  # unless the caller asks for another size
HEADER_SEARCH_CHARACTERS = 2**18
NAME_SEARCH_CHARACTERS = 2**22  # from which `init` lists the columns of a format with no header
MAX_LINE = 2**20  # bytes
MAX_QUOTED_LINES = 1000  # in one CSV row
BOM = "\ufeff"
UNDECODABLE = "\uffff"  # replaces invalid bytes. It is a non-character, so no real text holds it

_SCAN_BYTES = 2**18  # searched for line ends at a time: few enough to stay in the cache
# fsspec has these codecs only with packages that an executor may lack.
_ARROW_CODECS = {".zst": "zstd", ".lz4": "lz4"}
_DAMAGED_FILE_ERRORS = (
    *(UnicodeError, EOFError, NotImplementedError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)

codecs.register_error("xdeepfm", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


@dataclass
class Lines:
    """A batch of lines, from which a reader may have dropped some."""

    raw: pa.Array  # each line ends in "\n", so the array's bytes are a file that pyarrow can parse
    numbers: np.ndarray  # each line's number, from 0 at the start of the batch
    content: bytes  # the whole batch as it was read, with any dropped lines
    count: int  # the number of lines in `content`

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def text(self) -> pa.Array:
        """The lines without their line ends."""
        return pc.ascii_rtrim(self.raw, "\n")

    def keep(self, mask: np.ndarray) -> "Lines":
        if mask.all():
            return self
        first = int(mask.argmax())
        if mask[first:].all():  # as below a header, where nothing need be copied
            codes, offsets = bytes_and_offsets(self.raw[first:])
            raw = strings_between(codes[offsets[0] :], offsets - offsets[0])
            return replace(self, raw=raw, numbers=self.numbers[first:])
        return replace(self, raw=self.raw.filter(mask), numbers=self.numbers[mask])

    def where(self, pattern: str) -> np.ndarray:
        """Returns a mask of the lines in which a regular expression finds a match."""
        return matches(self.text, pattern)

    def may_contain(self, character: str) -> bool:
        """Searches for the character's first byte only, which is many times faster."""
        return character.encode()[:1] in self.content

    def containing(self, character: str) -> np.ndarray:
        if not self.may_contain(character):
            return np.zeros(len(self), bool)
        return matches(self.raw, escape(character))

    def may_start_with(self, characters: str) -> np.ndarray:
        """Returns a mask of the lines whose first byte occurs in one of the characters."""
        allowed = np.zeros(256, bool)
        allowed[list(characters.encode())] = True
        codes, offsets = bytes_and_offsets(self.raw)
        return np.frombuffer(bytearray(codes.take(offsets[:-1])).translate(allowed.data), bool)

    def records(self, encoding: str) -> Records:
        """Returns one row for each line, with no columns yet. Undecodable lines are rejected."""
        problems = Problems()
        problems.add(
            np.flatnonzero(self.containing(UNDECODABLE)),
            f"not valid {encoding} text. Save the file as UTF-8, or set data.encoding",
        )
        return Records({}, self.numbers, self.count, problems, self.raw)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def escape(text: str) -> str:
    """Escapes text for Arrow's regular expressions, within brackets or outside them."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def bytes_and_offsets(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns views of a string array's bytes, and of the offsets that delimit its values."""
    _, offsets, content = strings.buffers()
    if not len(strings):  # its buffers may be absent
        return np.zeros(0, np.uint8), np.zeros(1, np.int32)
    own = slice(strings.offset, strings.offset + len(strings) + 1)
    return np.frombuffer(content or b"", np.uint8), np.frombuffer(offsets, np.int32)[own]


def strings_between(
    content: bytes | np.ndarray, offsets: np.ndarray, is_valid: np.ndarray | None = None
) -> pa.Array:
    """Returns a string array of the bytes between consecutive offsets, without copying them."""
    validity = None if is_valid is None else pa.array(is_valid).buffers()[1]
    buffers = [validity, pa.py_buffer(offsets.astype(np.int32, copy=False)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def split_lines(content: bytes) -> pa.Array:
    """Returns the lines with their line ends. The last line must have one too."""
    codes = np.frombuffer(content, np.uint8)
    offsets = [
        np.flatnonzero(codes[start : start + _SCAN_BYTES] == ord("\n")) + (start + 1)
        for start in range(0, len(codes), _SCAN_BYTES)
    ]
    return strings_between(content, np.concatenate([[0], *offsets], dtype=np.int32))


def joined(strings: pa.Array) -> pa.Buffer:
    """Returns the strings' bytes end to end, without copying them."""
    _, offsets = bytes_and_offsets(strings)
    return strings.buffers()[2][offsets[0] : offsets[-1]]


def codec_of(url: str) -> str | None:
    """Returns the compression that the file's name or its store declares, if any."""
    return _codec_by_suffix(url) or ("gzip" if storage.is_gzip_encoded(url) else None)


def without_codec_suffix(url: str) -> str:
    return posixpath.splitext(url)[0] if _codec_by_suffix(url) else url


def _codec_by_suffix(url: str) -> str | None:
    suffix = posixpath.splitext(url)[1].lower()
    return _ARROW_CODECS.get(suffix) or fsspec.utils.infer_compression(url)


def is_splittable(url: str, encoding: str) -> bool:
    """Returns whether the start of a line can be found from any byte of the file."""
    return not codec_of(url) and "\n".encode(encoding) == b"\n"


def split_by_bytes(file: storage.File, encoding: str) -> list[FileSplit]:
    if file.size <= FILE_SPLIT_BYTES or not is_splittable(file.url, encoding):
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
    """Returns a file's first lines, and refuses a file that is not text."""
    batch = next(read_lines(FileSplit(url), encoding, HEADER_SEARCH_CHARACTERS), None)
    if batch is None:
        return []
    lines = batch.content.decode().split("\n")[:-1]
    if "\0" in lines[0] or UNDECODABLE in lines[0] or lines[0].startswith("PAR1"):
        with _open_bytes(FileSplit(url)) as stream:
            foreign.refuse_binary(url, stream.read(foreign.SIGNATURE_BYTES))
    if "\0" in lines[0]:
        raise UserError(f"{url} is not {encoding} text. Check data.format and data.encoding.")
    return lines


def lines_for_names(url: str, encoding: str) -> Lines:
    """Returns the lines from which `init` lists the columns of a format that has no header."""
    batch = next(read_lines(FileSplit(url), encoding, NAME_SEARCH_CHARACTERS), None)
    if batch is None:
        raise UserError(f"{url} is empty.")
    return batch


def read_lines(
    file_split: FileSplit, encoding: str, size: int = 0, quoted: bool = False
) -> Iterator[Lines]:
    """Yields batches of about `size` characters. If `quoted`, each ends outside quotes."""
    with _open_bytes(file_split) as stream:
        reader = _LineReader(stream, encoding, file_split.url)
        # A loop variable would keep each batch in memory while the caller filters it.
        yield from iter(lambda: reader.read_batch(size or BATCH_CHARACTERS, quoted), None)


class _LineReader:
    """Reads whole lines in any encoding and with any line ends, as UTF-8 that ends in "\\n"."""

    def __init__(self, stream: IO[bytes], encoding: str, url: str) -> None:
        self._url = url
        buffered = io.BufferedReader(cast(io.RawIOBase, stream), 2**16)
        start = buffered.peek()
        # Decoding costs a tenth of a CSV file's time, so UTF-8 with Unix line ends stays bytes.
        self._stream: IO[bytes] | IO[str] = buffered
        if codecs.lookup(encoding).name != "utf-8" or b"\r" in start or b"\n" not in start:
            self._stream = io.TextIOWrapper(buffered, encoding, errors="xdeepfm")

    def read_batch(self, size: int, quoted: bool) -> Lines | None:
        """Reads up to the end of the line that passes `size` characters. None at the end."""
        blocks = []
        while size >= 0:
            block, characters = self._read(size)
            if not block:
                break
            blocks.append(block)
            size -= characters
        if not blocks:
            return None
        if quoted:
            blocks += self._read_to_closing_quote(blocks)
        content = b"".join(blocks).removeprefix(BOM.encode())
        if not content.endswith(b"\n"):
            content += b"\n"
        raw = split_lines(content)
        if len(content) > MAX_LINE and np.diff(bytes_and_offsets(raw)[1]).max() > MAX_LINE + 1:
            raise self._line_too_long()
        return Lines(raw, np.arange(len(raw)), content, len(raw))

    def _read_to_closing_quote(self, blocks: Sequence[bytes]) -> list[bytes]:
        # NumPy counts ten times as fast as `bytes.count`.
        codes = (np.frombuffer(block, np.uint8) for block in blocks if b'"' in block)
        quotes = sum(int(np.count_nonzero(each == ord('"'))) for each in codes)
        lines: list[bytes] = []
        while quotes % 2 and len(lines) < MAX_QUOTED_LINES and (line := self._read(0)[0]):
            quotes += line.count(b'"')
            lines.append(line)
        return lines

    def _read(self, size: int) -> tuple[bytes, int]:
        """Returns at most `size` characters and the rest of their line, and how many that is."""
        start, rest = self._stream.read(size), self._stream.readline(MAX_LINE + 3)
        if len(rest) == MAX_LINE + 3:
            raise self._line_too_long()
        block = start + rest  # type: ignore[operator]  # both are text, or both are bytes
        if isinstance(block, bytes):
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if block.isascii():
                return block, len(block)
            text = block.decode(errors="xdeepfm")
            return text.encode() if UNDECODABLE in text else block, len(text)
        return block.encode(), len(block)

    def _line_too_long(self) -> UserError:
        return UserError(f"{self._url} has a line of over {MAX_LINE:,} bytes, which is the limit.")


@contextlib.contextmanager
def _open_bytes(file_split: FileSplit) -> Iterator[IO[bytes]]:
    """Opens a split's whole lines. A line belongs to the split in which the line before it ends."""
    url = file_split.url
    with failures.reading(url, *_DAMAGED_FILE_ERRORS), storage.open_file(url) as file:
        if file_split.stop is None:
            yield _decompressed(file, url)
            return
        file.seek(file_split.stop)
        stop = file_split.stop + len(file.readline(MAX_LINE + 2))
        file.seek(file_split.start)
        if file_split.start:
            file.readline(stop - file_split.start)
        yield cast(IO[bytes], _FileRange(file, stop - file.tell()))


class _FileRange(io.RawIOBase):
    """The next `size` bytes of a file. pyarrow's `get_stream` would copy them once more."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._remaining = cast(io.BufferedIOBase, file), size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = self._file.readinto(memoryview(buffer)[: self._remaining])
        self._remaining -= count
        return count


def _decompressed(file: IO[bytes], url: str) -> IO[bytes]:
    codec = _codec_by_suffix(url)
    if codec == "gzip" and storage.is_gzip_encoded(url):
        # `storage` has undone the store's gzip encoding, which is usually all that ".gz" means.
        start = cast(io.BufferedReader, file).peek(2)
        codec = codec if start.startswith(storage.GZIP_START) else None
    if codec == "zip":
        return _open_only_member(zipfile.ZipFile(file), url)
    if codec in _ARROW_CODECS.values():
        return cast(IO[bytes], pa.CompressedInputStream(pa.PythonFile(file, "r"), codec))
    return cast(IO[bytes], fsspec.compression.compr[codec](file, mode="rb"))


def _open_only_member(archive: zipfile.ZipFile, url: str) -> IO[bytes]:
    """Refuses an archive of several files, of which fsspec would silently read the first."""
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not posixpath.basename(member.filename).startswith(".")
    ]
    if len(members) != 1:
        names = ", ".join(member.filename[:60] for member in members[:4]) or "none"
        raise UserError(
            f"{url} is a zip archive of {len(members):,} files ({names}). Unpack it, and name "
            "the files to read."
        )
    if members[0].flag_bits & 1:
        raise UserError(f"{url} is a zip archive with a password. Unpack it first.")
    return archive.open(members[0])
