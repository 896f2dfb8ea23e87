"""Scoring through Spark gives what one machine gives."""

import shutil

import pytest
from support import (
    ROOT,
    command,
    probabilities,
    read_csv,
    write_csv,
)

from xdeepfm import UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.readers import lines
from xdeepfm.pipelines.scoring import spark as spark_scoring


def test_spark_submit_scores_as_one_machine_does(trained, clicks, tmp_path):
    options = ["--master=local[2]", "--conf=spark.ui.enabled=false"]
    command(
        "spark-submit", *options, ROOT / "jobs/predict.py", trained, clicks.test, tmp_path / "a.csv"
    )
    assert cli.main(["predict", str(trained), clicks.test, str(tmp_path / "b.csv")]) == 0
    found = probabilities(tmp_path / "a.csv/scores-0000000.csv")
    assert found == pytest.approx(probabilities(tmp_path / "b.csv"), abs=1e-6)


def test_spark_keeps_the_order_and_names_the_line(trained, rows, spark, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 20_000)
    rows[500]["price"] = "dear"
    (tmp_path / "in").mkdir()
    shutil.copy(write_csv(tmp_path / "in/a.csv", rows), tmp_path / "in/b.csv")
    words = str(trained), str(tmp_path / "in"), str(tmp_path / "p.csv")
    for _ in range(2):
        spark_scoring.predict(*words)
    parts = sorted((tmp_path / "p.csv").glob("*.csv"))
    scored = [row for part in parts for row in read_csv(part)]
    assert len(parts) > 2 and (tmp_path / "p.csv/_SUCCESS").exists()
    assert [row["row"] for row in scored] == 2 * [row["row"] for row in rows]
    assert [at for at, row in enumerate(scored) if not row["probability"]] == [500, 1103]
    with pytest.raises(UserError, match=r"(?s)a.csv line 502.*b.csv line 502"):
        spark_scoring.predict(*words, max_rejected=0)
    assert sorted((tmp_path / "p.csv").iterdir()) == [tmp_path / "p.csv/_SUCCESS", *parts]
    assert [row for part in parts for row in read_csv(part)] == scored
    (tmp_path / "p.csv/notes.txt").touch()
    for result in ("p.csv", "p.csv/notes.txt.csv"):
        (tmp_path / "p.csv/notes.txt.csv").touch()
        with pytest.raises(UserError, match="something other than a Spark result"):
            spark_scoring.predict(*words[:2], str(tmp_path / result))
