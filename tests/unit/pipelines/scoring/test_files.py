import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import contents, probabilities, read_csv, write_csv

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.scoring import inputs
from xdeepfm.pipelines.scoring.files import predict


@pytest.fixture
def rows(clicks):
    return [
        {key: value for key, value in row.items() if key not in ("clicked", "weight")}
        for row in read_csv(clicks.test)
    ]


def scored(trained, tmp_path, source, **options):
    predict(str(trained), str(source), str(tmp_path / "result.csv"), **options)
    return probabilities(tmp_path / "result.csv")


def test_any_format_in_any_runs_gives_the_same_rows_in_order(
    trained, clicks, rows, tmp_path, monkeypatch
):
    expected = scored(trained, tmp_path, clicks.test)
    monkeypatch.setattr(inputs, "BATCH_BYTES", 5000)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for source in (
        write_csv(tmp_path / "a.csv", rows, delimiter=";"),
        tmp_path / "a.parquet",
        tmp_path / "a.jsonl",
    ):
        np.testing.assert_allclose(scored(trained, tmp_path, source), expected, atol=1e-6)
    predict(str(trained), clicks.test, str(tmp_path / "result.parquet"))
    result = pq.read_table(tmp_path / "result.parquet").to_pydict()
    assert result == {
        "row": [row["row"] for row in rows],
        "probability": pytest.approx(expected.tolist(), abs=1e-6),
    }


def test_unseen_values_share_the_unknown_row(trained, rows, tmp_path, caplog):
    caplog.set_level("INFO", "xdeepfm")
    p = scored(
        trained,
        tmp_path,
        write_csv(
            tmp_path / "a.csv",
            [rows[0] | {"item": item, "history": ""} for item in ("y", "z", "item_0", "")],
        ),
    )
    assert (
        p[0] == pytest.approx(p[1], abs=1e-7)
        and len(set(p[1:].round(6))) == 3
        and "2 in item" in caplog.text
    )


def test_an_unreadable_row_keeps_its_place(trained, rows, tmp_path):
    rows[1]["price"] = "dear"
    source = write_csv(tmp_path / "a.csv", rows[:3])
    with pytest.raises(UserError, match=r"a.csv line 3: column 'price': 'dear' is not a number"):
        scored(trained, tmp_path, source)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv"]
    assert np.isnan(scored(trained, tmp_path, source, max_rejected=0.5)).tolist() == [
        False,
        True,
        False,
    ]


def test_a_key_that_no_json_row_has_is_named(trained, rows, tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({key: value for key, value in rows[0].items() if key != "slot"})
    )
    scored(trained, tmp_path, tmp_path / "a.jsonl")
    assert "No row has a value for 'slot'" in caplog.text


def test_an_id_is_no_formula(trained, rows, tmp_path):
    scored(
        trained,
        tmp_path,
        write_csv(tmp_path / "a.csv", [rows[0] | {"row": text} for text in ("=1+1", "-5", 'a,"b')]),
    )
    assert [row["row"] for row in read_csv(tmp_path / "result.csv")] == ["'=1+1", "-5", 'a,"b']


@pytest.mark.parametrize(
    "source", ["data/r.csv", "latest/r.csv", "data//r.csv", "hard.csv", "data"]
)
def test_the_input_is_never_overwritten(trained, rows, tmp_path, source):
    (tmp_path / "data").mkdir()
    # With this column it would pass for an earlier result.
    result = write_csv(tmp_path / "data/r.csv", [row | {"probability": 1} for row in rows])
    (tmp_path / "latest").symlink_to("data")
    (tmp_path / "hard.csv").hardlink_to(result)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="also the input"):
        predict(str(trained), f"{tmp_path}/{source}", result)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["mine.csv", "mine.parquet"])
def test_only_an_earlier_result_is_replaced(trained, clicks, rows, tmp_path, name):
    write_csv(tmp_path / "mine.csv", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "mine.parquet")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="is not an earlier result"):
        predict(str(trained), clicks.test, str(tmp_path / name))
    assert contents(tmp_path) == before
    (tmp_path / name).write_bytes(b"")  # as mktemp leaves it
    for source in (clicks.test, clicks.valid):
        predict(str(trained), source, str(tmp_path / name))
    read = pq.read_table if "parquet" in name else read_csv
    assert len(read(tmp_path / name)) == 401
