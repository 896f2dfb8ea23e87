"""Stands in for `pyarrow.fs.HadoopFileSystem`, with a local folder for each name node.

It keeps the behaviour of HDFS, libhdfs and pyarrow that matters here. A file shows from its first
byte. A rename replaces nothing, and goes into a target that is a folder. `move` deletes a target
file and renames again. A failed rename or delete is EIO, and any failed stat is "not found".
"""

import contextlib
import errno
import os
import shutil
import threading

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileType


class Cluster:
    def __init__(self, folder):
        self.folder, self.lock = folder, threading.RLock()
        self.errno = None  # with which every request fails
        self.before = lambda request, path: None

    def connect(self, host, port, **_):
        return Client(self, f"{self.folder}/{host}-{port}")


class Client:
    type_name = "hdfs"

    def __init__(self, cluster, root):
        self.cluster, self.root = cluster, root
        os.makedirs(root, exist_ok=True)

    @contextlib.contextmanager
    def _request(self, name, path):
        """Serialises requests, as a name node does."""
        self.cluster.before(name, path)
        if self.cluster.errno:
            raise OSError(self.cluster.errno, f"HDFS {name} failed")
        with self.cluster.lock:
            yield self.root + path

    def _describe(self, path):
        status = os.stat(self.root + path)
        kind = FileType.Directory if os.path.isdir(self.root + path) else FileType.File
        return FileInfo(path, kind, mtime=int(status.st_mtime), size=status.st_size)

    def _stat(self, path):
        try:
            with self._request("stat", path):
                return self._describe(path)
        except OSError:
            return FileInfo(path, FileType.NotFound)

    def get_file_info(self, paths):
        if not isinstance(paths, FileSelector):
            return [self._stat(path) for path in paths]
        with self._request("list", paths.base_dir) as local:
            if os.path.isfile(local):
                raise OSError("GetFileInfo expects base_dir of selector to be a directory")
            return [self._describe(os.path.join(paths.base_dir, n)) for n in os.listdir(local)]

    def _rename(self, source, target):
        with self._request("rename", target) as local:
            if os.path.isdir(local):
                local = os.path.join(local, os.path.basename(source))
            possible = os.path.exists(self.root + source) and os.path.isdir(os.path.dirname(local))
            if os.path.exists(local) or not possible:
                raise OSError(errno.EIO, "HDFS Rename failed")
            os.rename(self.root + source, local)

    def move(self, source, target):
        try:
            self._rename(source, target)
        except OSError:
            if not (self._stat(source).is_file and self._stat(target).is_file):
                raise
            self.delete_file(target)
            self._rename(source, target)

    def delete_file(self, path):
        with self._request("delete", path) as local:
            if not os.path.isfile(local):
                raise OSError(errno.EIO, "HDFS Delete failed")
            os.remove(local)

    def delete_dir(self, path):
        with self._request("delete", path) as local:
            shutil.rmtree(local)

    def create_dir(self, path, recursive=True):
        with self._request("mkdir", path) as local:
            os.makedirs(local, exist_ok=True)

    def open_input_file(self, path, compression=None):
        with self._request("open", path) as local:
            return pa.OSFile(local)

    open_input_stream = open_input_file

    def open_output_stream(self, path, compression=None):
        with self._request("create", path) as local:
            os.makedirs(os.path.dirname(local), exist_ok=True)
            stream = pa.OSFile(local, "wb")
        self.cluster.before("write", path)
        return stream
