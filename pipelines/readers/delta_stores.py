"""Gives the `deltalake` package, which has clients of its own, the settings of fsspec's."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.storage import stores

Options = dict[str, Any]
_AZURE_SCOPE = "https://storage.azure.com/.default"


def table_location(url: str) -> tuple[str, dict[str, str]]:
    """Returns a table's URL as deltalake spells it, and the options by which it is reached."""
    translations = {"s3": ("s3", _s3), "gcs": ("gs", _gcs), "azure": ("az", _azure)}
    if (store := stores.store_name(url)) not in translations:
        return url, {}
    scheme, translate = translations[store]
    filesystem, path = stores.locate(url)
    with stores.accessing(url):
        options = translate(filesystem)
    return f"{scheme}://{path}", {name: str(value) for name, value in options.items() if value}


def _s3(filesystem: Any) -> Options:
    """botocore resolves a profile as it does for s3fs, with its role, region and endpoint."""
    import botocore.session  # type: ignore[import-untyped]

    session = botocore.session.Session(profile=filesystem.kwargs.get("profile"))
    client = filesystem.client_kwargs
    key = filesystem.key or client.get("aws_access_key_id")
    secret = filesystem.secret or client.get("aws_secret_access_key")
    token = filesystem.token or client.get("aws_session_token")
    if not (key or filesystem.anon) and (credentials := session.get_credentials()):
        key, secret, token, *_ = credentials.get_frozen_credentials()
    endpoints = (
        filesystem.endpoint_url,
        client.get("endpoint_url"),
        os.environ.get("AWS_ENDPOINT_URL_S3"),
        os.environ.get("AWS_ENDPOINT_URL"),
        session.get_scoped_config().get("endpoint_url"),
    )
    return {
        "aws_endpoint_url": next(filter(None, endpoints), None),
        "aws_access_key_id": key,
        "aws_secret_access_key": secret,
        "aws_session_token": token,
        "aws_region": client.get("region_name")
        or os.environ.get("AWS_REGION")
        or session.get_config_variable("region"),
        "aws_skip_signature": filesystem.anon and "true",
        "aws_request_payer": filesystem.req_kw and "true",
        "aws_allow_http": "true",  # as s3fs does, where the endpoint asks for it
    }


def _gcs(filesystem: Any) -> Options:
    options = {"google_base_url": filesystem.base.removesuffix("/storage/v1/")}
    token = filesystem.storage_options.get("token")
    if filesystem.credentials.credentials is None:
        return options | {"google_skip_signature": "true"}
    if token in (None, "google_default", "cloud"):  # deltalake finds the same ones
        return options
    if isinstance(token, dict) and "private_key" in token:
        return options | {"google_service_account_key": json.dumps(token)}
    if isinstance(token, str) and os.path.isfile(token):
        return options | {"google_application_credentials": token}
    raise UserError(
        "A Delta table's log cannot be read with this kind of storage.gs.token. Give the path of "
        "a JSON credentials file, or leave it out to use Google's default credentials."
    )


def _azure(filesystem: Any) -> Options:
    """adlfs's client has the account, the endpoint and the key, from whichever option gave them."""
    client = filesystem.service_client
    endpoint = urlsplit(client.url)
    options = {
        "azure_storage_account_name": client.account_name,
        "azure_storage_endpoint": endpoint._replace(query="").geturl().rstrip("/"),
        "azure_allow_http": endpoint.scheme == "http" and "true",
    }
    if key := getattr(client.credential, "account_key", None):
        return options | {"azure_storage_account_key": key}
    if endpoint.query:
        return options | {"azure_storage_sas_key": endpoint.query}
    if identity := filesystem.sync_credential:  # a service principal, or Azure's default chain
        return options | {"azure_storage_token": identity.get_token(_AZURE_SCOPE).token}
    return options | {"azure_skip_signature": client.credential is None and "true"}
