"""What the request log holds, and its use by `compare` and by training."""

import json
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_csv, write_csv

import xdeepfm
from xdeepfm import Scorer
from xdeepfm.jobs import cli
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.scoring.server import endpoints, request_log
from xdeepfm.pipelines.scoring.server.samples import Sample
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.scoring.server.statistics import Board
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

START, HOUR = 1_772_323_200, 3600  # 2026-03-01
KEYS = st.sampled_from(["a", "A", "a.b", "b", "", "\ud800", "served_row"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


def logged(run, folder, requests, seconds=None):
    """Answers and logs the requests, and returns the log's rows and its counts."""
    model, recorder = ServedModel(str(run), ()), Board().recorder()
    writer = request_log.RequestLog(str(folder), recorder)
    for number, request in enumerate(requests):
        endpoint = endpoints.score if "rows" in request else endpoints.rank
        body, at = bytearray(json.dumps(request).encode()), int((seconds or time.time()) * 1e6)
        scored = endpoint(model, request).scored
        writer.add(Sample(model.description, f"r{number}", at + number, body, scored))
    writer.flush()
    tables = list(map(pq.read_table, sorted(folder.glob("*/*/*.parquet"))))
    table = pa.concat_tables(tables, promote_options="default") if tables else None
    return table, recorder.statistics.counts


def compared(table, run, folder):
    pq.write_table(table, folder / "labelled.parquet")
    words = ["compare", folder / "labelled.parquet", run, "--json", folder / "result.json"]
    assert cli.main(list(map(str, words))) == 0
    return json.loads((folder / "result.json").read_text())


def test_cells_of_any_shape_score_offline_as_they_were_served(trained, rows, tmp_path, capfd):
    row = rows[0]
    odd = [
        {"price": 9.5, "history": ["item_1", "item_2"], "image": [0.5, 1, 2], "time": START},
        {"price": "$1,234.50", "history": {"item_1": 2.5}, "image": None, "user": 7},
        {"price": None, "history": "item_3:2|item_4", "item": None, "note": {"a": [1]}},
        {"price": 0.699999988079071, "history": [], "served_probability": 5, "": 1, "\ud800": 1},
    ]
    respelt = {key.upper(): value for key, value in row.items()}
    requests = [{"rows": [row | each]} for each in odd] + [{"rows": [row | each for each in odd]}]
    requests += [{"rows": [respelt]}, {"rows": {key: [row[key]] * 2 for key in row}}]
    context = {key: row[key] for key in ("user", "history", "time")}
    candidates = [{k: v for k, v in each.items() if k not in context} for each in rows[:60]]
    requests.append({"context": context, "candidates": candidates, "top_k": 2})
    table, counts = logged(trained, tmp_path / "log", requests)
    assert counts == {("log_requests", "written"): 8, ("log_rows",): 71}
    assert table["note"].drop_null().to_pylist() == 2 * ['{"a": [1]}']
    assert table["served_rank"].drop_null().sort().to_pylist() == [1, 2]

    (check,) = compared(table, trained, tmp_path)["served"]
    assert check["as_logged"] | {"largest": 0} == {
        "rows": 71,
        "differing": 0,
        "largest": 0,
        "listed": [],
    }
    assert "Rows that A served: 71. All get the same score offline." in capfd.readouterr().out

    changed = table.to_pylist()
    changed[20]["price"], changed[30]["served_version"] = "12345", "another"
    result = compared(pa.Table.from_pylist(changed, table.schema), trained, tmp_path)
    (listed,) = result["served"][0]["as_logged"]["listed"]
    assert (listed["request"], listed["row"]) == ("r7", "9")
    assert listed["offline"] == pytest.approx(Scorer(trained).score(changed[20:21])[0], abs=1e-6)
    shown = capfd.readouterr()
    assert "1 get another score offline" in shown.out and "r7" in shown.out
    assert "1 of the 70 rows" in shown.err and "1 rows were served by none" in shown.err


@pytest.fixture(scope="module")
def model_and_row(trained, clicks):
    return ServedModel(str(trained), ()), read_csv(clicks.test)[0]


@given(st.lists(st.dictionaries(KEYS, JSON, max_size=3), min_size=1, max_size=3))
def test_any_columns_that_the_model_does_not_read_are_logged(
    model_and_row, tmp_path_factory, extras
):
    (model, row), recorder = model_and_row, Board().recorder()
    writer = request_log.RequestLog(str(tmp_path_factory.mktemp("log")), recorder)
    for request in ({"rows": [row | each for each in extras]}, {"rows": [row | extras[0]]}):
        body, scored = (
            bytearray(json.dumps(request).encode()),
            endpoints.score(model, request).scored,
        )
        writer.add(Sample(model.description, "r", 0, body, scored))
    writer.flush()
    assert recorder.statistics.counts["log_rows",] == len(extras) + 1


def test_files_are_bounded_and_a_failed_write_is_counted(
    trained, rows, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(request_log, "FILE_CELLS", 2000)
    requests = [{"rows": rows[:count]} for count in (40, 40, 40, 400)]
    table, counts = logged(trained, tmp_path / "log", requests, START)
    assert len(table) == 120 and counts["log_requests", "dropped"] == 1
    assert len(list((tmp_path / "log/2026-03-01/00").iterdir())) == 2

    (tmp_path / "file").touch()
    _, counts = logged(trained, tmp_path / "file", requests[:3])
    assert counts == {("log_requests", "failed"): 3}
    assert caplog.text.count("Requests are not being logged") == 1


def test_a_log_has_the_looked_up_values_shows_stale_ones_and_can_be_trained_on(
    one_rank, tmp_path, capfd
):
    def log_of(day):
        items = draw.integers(0, 40, 1500).tolist()
        return [
            {"at": START + 24 * HOUR * day + 57 * n, "user": n % 9, "item": item}
            | {"clicked": int(draw.random() < (item + 20 * day) % 40 / 50)}
            for n, item in enumerate(items)
        ]

    def train(name, *words):
        preprocess(config := xdeepfm.load_config(tree, [f"output={tmp_path / name}", *words]))
        metrics = stages.train(config, one_rank)
        export(config)
        return config, metrics

    draw = np.random.default_rng(0)
    (tmp_path / "logs").mkdir()
    write_csv(tmp_path / "logs/0.csv", log_of(0))
    items = write_csv(tmp_path / "items.csv", [{"item": n, "price": n + 0.5} for n in range(35)])
    data = {"train": f"{tmp_path}/logs", "label": "clicked", "time": "at", "refresh": "1h"}
    data["joins"] = {"items": {"url": items, "key": "item"}}
    data["aggregates"] = {"ctr": {"kind": "rate", "by": "item", "of": "clicked", "window": "12h"}}
    features = {"user": {}, "price": {"kind": "numeric"}, "ctr": {"kind": "numeric"}}
    tree = {"data": data, "features": features, "model": {"name": "lr"}}
    tree["train"] = {"device": "cpu", "epochs": 3, "batch_size": 100}
    config, _ = train("run")

    candidates = [{"item": n} for n in range(40)]
    requests = [{"context": {"user": n % 9}, "candidates": candidates} for n in range(40)]
    table, _ = logged(config.output, tmp_path / "requests", requests, START + 36 * HOUR)
    assert table["price"][:40].to_pylist() == [n + 0.5 for n in range(35)] + 5 * [None]
    assert table["at"].equals(table["served_at"]) and table["ctr"].null_count == 0
    chance = np.array(table["item"].to_pylist(), int) / 50
    table = table.append_column("clicked", pa.array(draw.random(len(table)) < chance))

    write_csv(tmp_path / "logs/1.csv", log_of(1))  # which the server had not been given
    xdeepfm.refresh(config)
    (check,) = compared(table, config.output, tmp_path)["served"]
    assert check["as_logged"]["differing"] == 0 and check["looked_up_again"]["differing"] > 1000

    data |= {"train": f"{tmp_path}/labelled.parquet", "format": "parquet", "split": {"by": "hash"}}
    assert train("again")[1]["valid"]["auc"] > 0.7
    assert "count only the requests that were logged" in capfd.readouterr().err
    del data["joins"], data["aggregates"], data["refresh"]
    as_logged, metrics = train("as logged")
    assert metrics["valid"]["auc"] > 0.7 and "ctr" in Scorer(as_logged.output).columns
