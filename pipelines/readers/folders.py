"""The columns that `name=value` folders give the files within them, as Hive and Spark write."""

from collections.abc import Iterable
from urllib.parse import unquote

from xdeepfm.pipelines.readers.records import simplify

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


def folder_columns(url: str, stored: Iterable[str] = ()) -> dict[str, str | None]:
    """A path's `name=value` folders, but for those that the file has a column for."""
    folders = dict(split_folder(folder) for folder in url.split("/")[:-1] if "=" in folder)
    own = set(map(simplify, stored)) if folders else set()
    return {name: value for name, value in folders.items() if simplify(name) not in own}


def split_folder(folder: str) -> tuple[str, str | None]:
    name, value = folder.split("=", 1)
    return unquote(name), None if value == NULL_FOLDER else unquote(value)
