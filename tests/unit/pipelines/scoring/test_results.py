"""Spark's result is replaced by a job that is killed at each step in turn."""

import itertools
import os
import uuid

import fsspec
import pytest

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.scoring import results
from xdeepfm.pipelines.scoring.results import ResultFolder

STEPS = [(storage, "publish"), (storage, "remove_file"), (storage, "remove_empty_folder")]
STEPS += [(os, "rename"), (results, "_exchange_paths")]


class KilledError(BaseException):
    pass


def result_of(content, files):
    return {f"scores-{number:07}.csv": f"{content} {number}" for number in range(files)}


def run(url, result):
    folder = ResultFolder(url)
    folder.refuse_other_files()
    with folder.writing():
        for name, text in result.items():
            storage.write_text(storage.join(folder.write_url, name), text)
    folder.publish(list(result))


def survives(steps, *words):
    """Returns whether the job ends before it is killed, which is after that many changes."""
    done = itertools.count()

    def mortal(step):
        def take(*arguments):
            if next(done) >= steps:
                raise KilledError
            return step(*arguments)

        return take

    with pytest.MonkeyPatch.context() as patch:
        for module, name in STEPS:
            patch.setattr(module, name, mortal(getattr(module, name)))
        try:
            run(*words)
        except KilledError:
            return False
    return True


def seen(url):
    """Returns what a reader finds, or None if the folder does not say that it is whole."""
    names = storage.names(url)
    found = {n: storage.read_bytes(f"{url}/{n}").decode() for n in names if n[0] not in "_."}
    return found if "_SUCCESS" in names else None


@pytest.mark.parametrize("place", ["disk", "network disk", "object store"])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 2)])
def test_a_whole_result_is_there_whenever_the_job_is_killed(
    tmp_path, monkeypatch, place, before, after
):
    if place == "network disk":
        monkeypatch.setattr(results, "_exchange_paths", lambda first, second: False)
    root = f"memory://{uuid.uuid4().hex}" if place == "object store" else str(tmp_path)
    old, new, last = result_of("old", before), result_of("new", after), result_of("last", 2)
    for steps in itertools.count():
        url = f"{root}/{steps}/p.csv"
        run(url, old)
        if survives(steps, url, new):
            break
        if place == "disk" or before == after:
            assert seen(url) in (old, new)
        else:
            assert seen(url) in (old, new) or (seen(url), seen(f"{url}/_next")) == (None, new)

        with pytest.raises(UserError), ResultFolder(url).writing():
            raise UserError("The next job's input is refused.")
        assert seen(url) in (old, new)
        run(url, last)
        assert seen(url) == last and not storage.names(f"{url}/_next")
        assert storage.names(f"{root}/{steps}") == ["p.csv"]
    assert steps > 3 and seen(url) == new and not storage.names(f"{url}/_next")
    if place == "object store":
        fsspec.filesystem("memory").rm(root, recursive=True)


def test_a_link_and_the_folders_permissions_stay(tmp_path):
    (tmp_path / "real").mkdir(mode=0o750)
    (tmp_path / "p.csv").symlink_to("real")
    for content in ("old", "new"):
        run(str(tmp_path / "p.csv"), result_of(content, 2))
    assert (tmp_path / "p.csv").is_symlink() and seen(str(tmp_path / "real")) == result_of("new", 2)
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o750
