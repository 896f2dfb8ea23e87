"""HDFS through pyarrow, with files that appear whole and never go missing while replaced.

HDFS shows a file from its first byte, so each file is written under another name and then renamed.
An HDFS rename never replaces a file: pyarrow's `move` deletes the target and renames again, and in
between there is no file. So a complete draft is first *staged* under a name that includes its
target's. While the target is missing, even if the writer was killed, readers use the staged file.
"""

import contextlib
import errno
import io
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable
from typing import IO, Any, TypeVar

from fsspec.implementations.arrow import HadoopFileSystem
from fsspec.spec import AbstractBufferedFile

T = TypeVar("T")
Details = dict[str, Any]
_STAGED = re.compile(r"\.xdeepfm-[0-9a-f]{32}-(.+)")
_ATTEMPTS = 20  # an attempt fails only if it races with another writer
_JAVA_EXCEPTION = 255  # libhdfs's errno for other Java exceptions, such as a refused connection


def is_denied(error: Exception) -> bool:
    return False  # libhdfs gives EACCES, which is a PermissionError


def is_transient(error: Exception) -> bool:
    if not isinstance(error, OSError):
        return False
    return error.errno == _JAVA_EXCEPTION or "HDFS connection failed" in str(error)


class FileSystem(HadoopFileSystem):  # type: ignore[misc]
    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """Keeps a glob's `?`, at which fsspec's own method would cut the path."""
        return re.sub(r"^hdfs://[^/]*|\?replication=\d+$", "", path).rstrip("/") or "/"

    def ls(self, path: str, detail: bool = False, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            found = [{**it, "name": name} for name, it in self._visible(path).items()]
        except OSError:
            found = [self.info(path)]  # pyarrow refuses to list a file
            if found[0]["type"] == "directory":
                raise
        return found if detail else [entry["name"] for entry in found]

    def info(self, path: str, **_: Any) -> Details:
        path = self._strip_protocol(path)
        return {**self._at_stored_path(path, self._stat), "name": path}

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        def read(stored: str) -> bytes:
            # pyarrow looks the size up by name, so it may be a newer file's. Read to the end.
            with self.fs.open_input_stream(stored, compression=None) as stream:
                return b"".join(iter(lambda: stream.read(2**20), b""))

        return self._at_stored_path(self._strip_protocol(path), read)[start:end]

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb":
            return super()._open(path, mode, **options)
        cache_type = options.get("cache_type", "readahead")
        return self._at_stored_path(path, lambda stored: _Reader(self, stored, cache_type))

    def put_file(self, lpath: str, rpath: str, **_: Any) -> None:
        with open(lpath, "rb") as source:
            self._replace(source, self._strip_protocol(rpath))

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        if mode == "create":
            self._create(value, self._strip_protocol(path))
        else:
            self._replace(io.BytesIO(value), self._strip_protocol(path))

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        target = self._strip_protocol(path2)
        self.fs.create_dir(posixpath.dirname(target))
        self._at_stored_path(self._strip_protocol(path1), lambda it: self._install(it, target))

    def rm_file(self, path: str) -> None:
        def delete(stored: str) -> None:
            try:
                self.fs.delete_file(stored)
            except OSError:
                self._stat(stored)  # libhdfs reports a missing file as EIO
                raise

        self._at_stored_path(self._strip_protocol(path), delete)

    def remove_empty_folder(self, path: str) -> None:
        if not self.ls(path):  # pyarrow deletes a folder with all that is in it
            self.fs.delete_dir(path)

    def _replace(self, source: IO[bytes], path: str) -> None:
        draft = _draft_beside(path)
        try:
            self._write(source, draft)
            self._install(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.fs.delete_file(draft)
            raise

    def _install(self, source: str, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if super().info(path)["type"] == "directory":  # a rename would go into it
                raise IsADirectoryError(errno.EISDIR, "Is a directory", path)
        staged = f"{_draft_beside(path)}-{posixpath.basename(path)}"
        try:
            self.fs.move(source, staged)
        except OSError:
            self._stat(source)
            raise
        for _ in range(_ATTEMPTS - 1):
            try:
                return self.fs.move(staged, path)
            except OSError as error:
                if error.errno != errno.EIO:  # EIO means that a speculative task got in between
                    raise
        self.fs.move(staged, path)

    def _create(self, content: bytes, path: str) -> None:
        """Creates a file by a rename into its *folder*, which fails if the name is taken."""
        if self.exists(path):
            raise FileExistsError(path)
        (folder, name), drafts = posixpath.split(path), _draft_beside(path)
        try:
            self._write(io.BytesIO(content), f"{drafts}/{name}")
            self.fs.move(f"{drafts}/{name}", folder)
        except OSError:
            if self.exists(path):
                raise FileExistsError(path) from None
            raise
        finally:
            with contextlib.suppress(OSError):
                self.fs.delete_dir(drafts)
        # If the name was free only because its file was being replaced, restore that file.
        for entry in super().ls(folder, detail=True):
            if _target_of(entry["name"]) == path:
                with contextlib.suppress(FileNotFoundError):  # its writer has just finished
                    self.pipe_file(path, self.cat_file(entry["name"]))
                raise FileExistsError(path)

    def _write(self, source: IO[bytes], path: str) -> None:
        with self.fs.open_output_stream(path, compression=None) as stream:  # it makes the folders
            shutil.copyfileobj(source, stream, 2**22)

    def _stat(self, path: str) -> Details:
        try:
            return super().info(path)
        except FileNotFoundError:
            # pyarrow takes any failure for "not found", even an outage. Opening gives the cause.
            self.fs.open_input_file(path).close()
            return super().info(path)

    def _visible(self, folder: str) -> dict[str, Details]:
        """Returns a folder's entries by path. The newest staged file replaces a missing target."""
        from pyarrow.fs import FileSelector

        listed = map(self._make_entry, self.fs.get_file_info(FileSelector(folder)))
        found = {entry["name"]: entry for entry in listed}
        staged = [entry for entry in found.values() if _target_of(entry["name"])]
        for entry in sorted(staged, key=lambda entry: entry["mtime"], reverse=True):
            if (target := _target_of(entry["name"])) and target not in found:
                found[target] = found.pop(entry["name"])
        return found

    def _at_stored_path(self, path: str, action: Callable[[str], T]) -> T:
        """Calls `action` with the file's path, or with its staged file's if the file is missing."""
        stored = path
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                return action(stored)
            try:
                stored = self._visible(posixpath.dirname(path))[path]["name"]
            except (KeyError, FileNotFoundError, PermissionError):
                raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
        raise OSError(errno.EBUSY, "The file is being replaced continuously", path)


class _Reader(AbstractBufferedFile):  # type: ignore[misc]
    """Reads byte ranges as the other stores' files do, so that errors get the same messages."""

    def __init__(self, filesystem: FileSystem, path: str, cache_type: str) -> None:
        self._file = filesystem.fs.open_input_file(path)
        super().__init__(filesystem, path, cache_type=cache_type, size=self._file.size())

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._file.read_at(min(end, self.size) - start, start)

    def close(self) -> None:
        if hasattr(self, "mode"):  # it was opened
            self._file.close()
            super().close()


def _draft_beside(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), f".xdeepfm-{uuid.uuid4().hex}")


def _target_of(path: str) -> str | None:
    """Returns the path that a staged file will be renamed to, or None for any other file."""
    folder, name = posixpath.split(path)
    match = _STAGED.fullmatch(name)
    return posixpath.join(folder, match[1]) if match else None
