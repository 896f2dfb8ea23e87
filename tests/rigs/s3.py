"""Starts MinIO, a real S3 server."""

import contextlib

import fsspec
from support import environment, program, running, wait_until

KEYS = {
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextlib.contextmanager
def s3_server(folder, address, inside=()):
    (folder / "store/bucket").mkdir(parents=True, exist_ok=True)
    (folder / "minio.log").write_text("")
    env = environment(
        MINIO_ROOT_USER=KEYS["AWS_ACCESS_KEY_ID"],
        MINIO_ROOT_PASSWORD=KEYS["AWS_SECRET_ACCESS_KEY"],
        MINIO_BROWSER="off",
        MINIO_UPDATE="off",
        HOME=str(folder),
    )
    with running(
        [*inside, program("minio"), "server", folder / "store", "--address", address],
        folder / "minio.log",
        env,
    ):
        wait_until(lambda: "API:" in (folder / "minio.log").read_text(), 60)
        yield


def s3_client(address):
    return fsspec.filesystem(
        "s3",
        endpoint_url=f"http://{address}",
        key=KEYS["AWS_ACCESS_KEY_ID"],
        secret=KEYS["AWS_SECRET_ACCESS_KEY"],
    )
