import datetime
import decimal

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from support import probabilities

from xdeepfm import Scorer, UserError
from xdeepfm.pipelines.scoring.files import predict


@pytest.fixture(scope="module")
def scorer(trained):
    return Scorer(trained)


def test_dicts_tables_and_frames_score_as_the_file_does(scorer, rows, trained, clicks, tmp_path):
    predict(str(trained), clicks.test, str(tmp_path / "p.csv"))
    table, frame = pyarrow.csv.read_csv(clicks.test), pd.read_csv(clicks.test)
    typed = [
        row
        | {
            "history": {}
            if not row["history"]
            else dict(entry.split(":") for entry in row["history"].split("|")),
            "price": [float, decimal.Decimal, str][at % 3](row["price"] or "nan"),
            "time": datetime.datetime.fromtimestamp(int(row["time"]), datetime.UTC),
        }
        for at, row in enumerate(rows)
    ]
    once = [
        len(new["history"]) == old["history"].count(":")
        for new, old in zip(typed, rows, strict=True)
    ]
    expected = probabilities(tmp_path / "p.csv")
    for given in (
        rows,
        table,
        table.to_pylist(),
        frame,
        frame.astype(object),
        frame.convert_dtypes().set_index(frame.index[::-1]),
        frame.astype({"slot": "category"}).rename(columns=str.upper),
        frame.to_dict("records"),
    ):
        np.testing.assert_allclose(scorer.score(given), expected, atol=1e-6)
    np.testing.assert_allclose(scorer.score(typed)[once], expected[once], atol=1e-6)
    assert scorer.score([]).shape == (0,)


def test_an_id_is_the_same_as_any_type(scorer, rows):
    for same in ([7, 7.0, "7", np.int32(7), b"7"], [2**70, str(2**70)], [None, "", float("nan")]):
        mixed = scorer.score([rows[0] | {"user": user} for user in same])
        alone = [scorer.score([rows[0] | {"user": user}])[0] for user in same]
        np.testing.assert_allclose([*mixed, *alone], mixed[0], atol=1e-6)


@pytest.mark.parametrize("shared", [["user", "history", "time", "slot"], ["price"], []])
def test_rank_orders_as_score_does(scorer, rows, shared, monkeypatch):
    context = {name: rows[5][name] for name in shared}
    candidates = [{k: v for k, v in row.items() if k not in shared} for row in rows[:50]]
    expected = scorer.score([context | candidate for candidate in candidates])
    sizes = {}

    def counting(features, encoded):
        sizes.update({name: len(column.values) for name, column in encoded.columns.items()})

    monkeypatch.setattr(scorer._monitor, "add", counting)
    for given in (candidates, table := pa.Table.from_pylist(candidates), table.to_pydict()):
        ranked = scorer.rank(context, given, 7)
        assert [each.candidate for each in ranked] == np.argsort(-expected)[:7].tolist()
        assert [p for _, p in ranked] == pytest.approx(np.sort(expected)[:-8:-1], abs=1e-6)
    assert sizes["ids:user"] == (1 if "user" in shared else 50) and sizes["ids:slot.x.price"] == 50
    assert len(scorer.rank(context, candidates)) == 50 and scorer.rank(context, []) == []


def test_bad_rows_are_named(scorer, rows):
    slip = {key.replace("slot", "solt"): value for key, value in rows[0].items()}
    for attempt, message in (
        (lambda: scorer.score([slip]), "no column 'slot' in rows.*Did you mean 'solt'"),
        (lambda: scorer.rank({}, [slip]), "no column 'slot' in candidates|in context"),
        (lambda: scorer.score([rows[0], rows[1] | {"price": "dear"}]), "row 1, column 'price'"),
        (lambda: scorer.score([rows[0] | {"item": [["a"]]}]), "nested too deeply"),
        (lambda: scorer.score(rows[0]), "must be a list of dicts"),
        (lambda: scorer.rank({"user": "u"}, rows), "'user' is in both"),
        (lambda: scorer.rank({}, rows, -1), "top_k"),
    ):
        with pytest.raises(UserError, match=message):
            attempt()


def test_a_bundle_at_a_url_is_memory_mapped(scorer, rows, trained):
    fsspec.filesystem("memory").put(str(trained / "model"), "/bundle", recursive=True)
    remote = Scorer("memory://bundle")
    assert remote.score(rows).tolist() == scorer.score(rows).tolist()
    assert not any(table.flags.writeable for table in remote._model.tables.values())


def test_a_dict_of_columns_scores_as_its_rows_do(trained, rows):
    scorer, columns = Scorer(trained), {key: [row[key] for row in rows] for key in rows[0]}
    expected = scorer.score(rows).tolist()
    assert scorer.score(columns).tolist() == expected
    columns["SLOT"], columns["item"] = np.array(columns.pop("slot")), pa.array(columns["item"])
    assert scorer.score(columns).tolist() == expected
    assert not len(scorer.score({}))
    with pytest.raises(
        UserError, match=r"is not a list of cells\. To give one row, put it in a list"
    ):
        scorer.score(rows[0])
    with pytest.raises(UserError, match=r"differ in length.*'price' has 2"):
        scorer.score(columns | {"price": [1, 2]})
