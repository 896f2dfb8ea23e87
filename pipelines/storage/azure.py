"""adlfs, restricted to the account that a URL names. Importing this needs the azure extra.

An upload appears whole, and `mode="create"` sends `If-None-Match: *`.
"""

import tempfile
from typing import Any
from urllib.parse import urlsplit

import adlfs  # type: ignore[import-untyped]
from azure.core import exceptions

_UPLOAD_ATTEMPTS = 4
_NETWORK_ERRORS = (
    exceptions.ServiceRequestError,
    exceptions.ServiceResponseError,
    exceptions.IncompleteReadError,
)


def is_denied(error: Exception) -> bool:
    return isinstance(error, exceptions.ClientAuthenticationError) or _status(error) in (401, 403)


def is_transient(error: Exception) -> bool:
    return isinstance(error, _NETWORK_ERRORS) or _status(error) in (408, 429, 500, 502, 503, 504)


def _status(error: Exception) -> int | None:
    return error.status_code if isinstance(error, exceptions.HttpResponseError) else None


class FileSystem(adlfs.AzureBlobFileSystem):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        named, connected = options.get("account_name"), self.service_client.account_name
        if self.connection_string and named and connected and named != connected:
            # adlfs would use the container of the same name in the other account.
            raise ValueError(f"its account is {named}, but the connection string is {connected}'s.")

    @staticmethod
    def _get_kwargs_from_urls(urlpath: str) -> dict[str, Any]:
        """Also finds the account in Azure's other clouds. adlfs knows only core.windows.net."""
        options = adlfs.AzureBlobFileSystem._get_kwargs_from_urls(urlpath)
        _, at, host = urlsplit(urlpath).netloc.partition("@")
        if at and "account_name" not in options:
            options["account_name"] = host.partition(".")[0]
            options["account_host"] = host.replace(".dfs.", ".blob.", 1)
        return options

    def put_file(self, lpath: str, rpath: str, **options: Any) -> None:
        """Uploads again if a speculative task's commit made Azure drop this upload's blocks."""
        for attempts_left in reversed(range(_UPLOAD_ATTEMPTS)):
            try:
                return super().put_file(lpath, rpath, **options)
            except exceptions.HttpResponseError as error:
                if getattr(error, "error_code", None) != "InvalidBlockList" or not attempts_left:
                    raise

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        """Moves through a local copy, since adlfs deletes the source before its own copy ends."""
        with tempfile.NamedTemporaryFile() as copy:
            self.get_file(path1, copy.name)
            self.put_file(copy.name, path2)
        self.rm_file(path1)

    def remove_empty_folder(self, path: str) -> None:
        """Removes a real folder, which only an account with a hierarchical namespace has."""
        if not self.ls(path):
            self.rm_file(path)
