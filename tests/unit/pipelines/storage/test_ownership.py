"""xdeepfm takes a folder, and removes files from it, only where it made them."""

import pytest
from support import contents

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import ownership
from xdeepfm.pipelines.storage.ownership import MarkedFolder, OwnedPaths

PARTS = OwnedPaths("part-{n}.{csv,parquet}", "manifest.json")
PATHS = OwnedPaths(PARTS.under("day-{date}"), OwnedPaths("report.html", signature=r"\Aours"))
FOLDER = MarkedFolder("test", PATHS, recognised_by=("*/manifest.json",))


def write(folder, *paths, text="mine"):
    for path in paths:
        storage.write_text(f"{folder}/{path}", text)


def test_only_named_files_and_emptied_folders_are_removed(tmp_path):
    theirs = [
        "day-2026-03-01/part-1.csv.bak",
        "day-2026-03-01/part-1xcsv",
        "day-2026-03-01/part-a.csv",
        "day-2026-03-01/saved/part-1.csv",
        "day-best/part-1.csv",
        "part-1.csv",
        "report.html",
    ]
    ours = ["day-2026-03-01/part-1.csv", "day-2026-03-02/part-22.parquet", f".xdeepfm-{'0' * 32}"]
    write(tmp_path, *theirs, *ours)
    ownership.remove(str(tmp_path), PATHS)
    assert sorted(contents(tmp_path)) == theirs and not (tmp_path / "day-2026-03-02").exists()


def test_manifests_are_removed_first_and_markers_last(tmp_path, monkeypatch):
    paths = ["a/manifest.json", "a/part-1.csv", "a/.xdeepfm-test", ".xdeepfm-test"]
    write(tmp_path, *paths)
    removed = []
    monkeypatch.setattr(storage, "remove_file", removed.append)
    inner = OwnedPaths(PARTS, FOLDER.marker).under("a")
    ownership.remove(str(tmp_path), OwnedPaths(inner, FOLDER.marker))
    assert removed == [f"{tmp_path}/{path}" for path in paths]


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize(
    "path", ["report.html", "report.html/a", "day-2026-03-01", "day-2026-03-01/notes/a.txt"]
)
def test_an_entry_that_someone_else_made_is_refused(tmp_path, path, is_marked):
    if is_marked:
        FOLDER.take(str(tmp_path))
    write(tmp_path, path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="was not written by xdeepfm"):
        FOLDER.take(str(tmp_path))
    assert contents(tmp_path) == before


def test_an_unmarked_folder_is_recognised_by_its_manifest(tmp_path):
    write(tmp_path, "report.html", "day-2026-03-01/part-1.csv", text="ours")
    with pytest.raises(UserError, match="was not written by xdeepfm"):
        FOLDER.take(str(tmp_path))
    write(tmp_path, "day-2026-03-01/manifest.json", "notes.txt")
    FOLDER.take(str(tmp_path))
    assert (tmp_path / FOLDER.marker).exists()
