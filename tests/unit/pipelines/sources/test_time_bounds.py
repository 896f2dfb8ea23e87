"""A split by time rejects the rows of a broken clock, and no others."""

import pytest
from support import config_of, read_split, write_csv

import xdeepfm
from xdeepfm.pipelines.artifacts.dataset import SPLITS

YEAR_2023, YEAR_2099 = 1_700_000_000, 4_071_000_000


def row_numbers_by_split(folder, times, **data):
    rows = [
        {"at": at, "n": n + 1, "label": n % 2, "item": n % 7, "session": n % 1000 // 5}
        for n, at in enumerate(times)
    ]
    data |= {"train": write_csv(folder / "log.csv", rows), "weight": "n", "time": "at"}
    data["time_format"] = "unix"
    config = config_of(output=str(folder / "run"), data=data, features={"item": {}})
    url = xdeepfm.preprocess(config).url
    return [sorted(map(int, read_split(url, split)["weight"].to_pylist())) for split in SPLITS]


@pytest.mark.parametrize("data", [{}, {"group": "session"}])
def test_rows_of_1970_and_2099_are_rejected_and_move_no_other_row(tmp_path, data, caplog):
    times = [YEAR_2023 + 60 * n for n in range(1000)]
    (tmp_path / "sound").mkdir()
    expected = row_numbers_by_split(tmp_path / "sound", times, **data)
    assert (
        row_numbers_by_split(tmp_path, [*times, 0, 86400, YEAR_2099, YEAR_2099], **data) == expected
    )
    assert "the time is impossible" in caplog.text


@pytest.mark.parametrize(("first", "step"), [(0, 60), (0, 10**5), (YEAR_2099, 60)])
def test_times_from_an_origin_of_the_logs_own_are_all_kept(tmp_path, first, step):
    splits = row_numbers_by_split(tmp_path, [first + step * n for n in range(1000)])
    assert splits == [list(range(1, 801)), list(range(801, 901)), list(range(901, 1001))]
