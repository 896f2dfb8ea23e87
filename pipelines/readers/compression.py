"""Text files whose names, or whose store, say that they are compressed."""

import contextlib
import io
import lzma
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

import fsspec.compression
import fsspec.utils
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage

DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError)
# fsspec has these only with packages that an executor may lack.
_ARROW_CODECS = {".zst": "zstd", ".lz4": "lz4"}


def codec_of(url: str) -> str | None:
    """A file that has a codec is larger than its listed size, and cannot be read in pieces."""
    return _named_codec(url) or ("gzip" if storage.is_gzip_encoded(url) else None)


def _named_codec(url: str) -> str | None:
    suffix = posixpath.splitext(url)[1].lower()
    return _ARROW_CODECS.get(suffix) or fsspec.utils.infer_compression(url)


def plain_name(url: str) -> str:
    """Without the codec's suffix."""
    return posixpath.splitext(url)[0] if _named_codec(url) else url


@contextlib.contextmanager
def decompressed(file: IO[bytes], url: str) -> Iterator[IO[bytes]]:
    codec = _named_codec(url)
    if codec == "gzip" and storage.is_gzip_encoded(url):
        # `storage` has undone the encoding. The name mostly means that same one, and not a second.
        start = cast(io.BufferedReader, file).peek(2)
        codec = codec if start.startswith(storage.GZIP_START) else None
    if codec == "zip":
        with zipfile.ZipFile(file) as archive:
            yield archive.open(_only_member(archive, url))
    elif codec in _ARROW_CODECS.values():
        yield io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(file, "r"), codec))
    else:
        yield fsspec.compression.compr[codec](file, mode="rb")


def _only_member(archive: zipfile.ZipFile, url: str) -> zipfile.ZipInfo:
    """fsspec would read the first of several, and say nothing."""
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
    return members[0]
