"""The messages for a full disk. tests/integration/test_faults.py fills a real one."""

import errno
import os
import sys
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from py4j.protocol import Py4JError
from support import command

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.jobs.console import exit_status
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.engine import session
from xdeepfm.pipelines.storage import lock


def fill_in_python():
    with open("/dev/full", "wb") as file:
        file.write(b"1")


def fill_in_arrow():
    with pa.OSFile("/dev/full", "wb") as file:
        file.write(b"1")


def fill_under_another_error():
    try:
        fill_in_python()
    finally:
        raise RuntimeError("unexpected pos 64 vs 0")


@pytest.mark.parametrize("fill", [fill_in_python, fill_in_arrow, fill_under_another_error])
def test_a_full_temporary_folder_is_named(fill, tmp_path, capfd):
    def fill_while_writing():
        with storage.create(f"{tmp_path}/a"):
            fill()

    for job in (fill, fill_while_writing):
        assert exit_status(job) == 1
        (line,) = capfd.readouterr().err.splitlines()
        assert f"temporary folder {tempfile.gettempdir()}: No space" in line and "TMPDIR" in line
    assert not os.listdir(tmp_path)


def test_a_file_that_has_no_room_is_named(tmp_path):
    def write(url):
        with pytest.raises(JobError) as raised, storage.create(url) as file:
            with open("/dev/full", "wb") as full:
                os.dup2(full.fileno(), file.fileno())
            pq.write_table(pa.table({"n": range(10_000)}), file)
        return str(raised.value)

    assert write(f"{tmp_path}/a") == (
        f"Cannot write {tmp_path}/a: No space left on device. Free some space on that disk, and "
        "run the same command again."
    )
    assert not os.listdir(tmp_path)
    assert "a draft of memory://a in the temporary folder" in write("memory://a")


def test_a_lock_that_was_released_on_a_full_disk_is_free(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, lock.Lock(str(tmp_path)):
        patch.setattr(storage, "write_text", lambda *_: fill_in_python())
    monkeypatch.setattr(lock.time, "sleep", lambda _: pytest.fail("It waited for the lock."))
    with lock.Lock(str(tmp_path)) as taken:
        taken.check()


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "I/O error"), UserError("'No space left on device' is no number")]
)
def test_other_errors_pass(error):
    with pytest.raises(type(error)) as raised, storage.naming_full_disks():
        raise error
    assert raised.value is error


def test_sparks_scratch_space_is_named():
    with pytest.raises(JobError, match=r"spark\.local\.dir"), session._naming_full_scratch():
        raise Py4JError("Job aborted: java.io.IOException: No space left on device")


def test_a_full_standard_output_is_named():
    script = "from xdeepfm.jobs.console import *; sys.exit(exit_status(lambda: print(1)))"
    done = command("sh", "-c", '"$0" -c "$1" > /dev/full', sys.executable, script, status=1)
    assert done.stderr.startswith("Error: Cannot write the standard output: No space left")
    assert len(done.stderr.splitlines()) == 1
