"""The text of a URL: its spelling, and the host or account that it names."""

import glob
import re

import fsspec

from xdeepfm.configs.errors import UserError

_ROOT = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/]*)")
_ONE_SLASH = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/(?!/)(.*)", re.DOTALL)
_HADOOP_ONLY = {"s3n": "s3", "wasb": "abfs", "wasbs": "abfss"}  # and fsspec's name for each


def protocol(url: str) -> str | None:
    match = _ROOT.match(url)
    return match[1] if match else None


def check_spelling(url: str) -> None:
    """Hadoop takes `hdfs:/x` for a URL, and fsspec takes it for a local folder named `hdfs:`."""
    if (match := _ONE_SLASH.fullmatch(url)) and match[1] not in ("file", "local"):
        name, path = _HADOOP_ONLY.get(match[1], match[1]), match[2]
        spellings = {
            "dbfs": f"/dbfs/{path}, where Databricks mounts it, or the URL of the store behind it",
            "hdfs": f"hdfs:///{path}, or hdfs://HOST:PORT/{path}",
        }
        spelling = spellings.get(name, f"{name}://{path}")
        raise UserError(f"Cannot open {url} as it is spelt. Write {spelling}.")
    if (given := protocol(url)) in _HADOOP_ONLY:
        spelling = _HADOOP_ONLY[given] + url.removeprefix(given)
        raise UserError(f"Cannot open {url} as it is spelt. Write {spelling}.")


def beside(url: str, filesystem: fsspec.AbstractFileSystem, path: str) -> str:
    """The URL of a path on the filesystem that `url` led to, with the same host or account."""
    match = _ROOT.match(url)
    if match is None or match[1] in ("file", "local"):
        return path if "file" in filesystem.protocol else filesystem.unstrip_protocol(path)
    # Stored stamps spell s3a:// as s3://, and an HTTP path is a URL already.
    if match[1] in ("s3", "s3a", "http", "https") or glob.has_magic(match[2]):
        return filesystem.unstrip_protocol(path)
    bucket = filesystem._strip_protocol(f"{match[0]}/").strip("/")  # empty, where there is a host
    return f"{match[0]}/{path.lstrip('/').removeprefix(bucket).lstrip('/')}"
