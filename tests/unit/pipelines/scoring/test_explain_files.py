import json
import re

import pytest
from support import write_csv

from xdeepfm import Scorer
from xdeepfm.jobs import cli
from xdeepfm.pipelines.scoring import inputs


@pytest.fixture
def explain(trained, capsys):
    def run(*words):
        status = cli.main(["explain", str(trained), *map(str, words)])
        return status, *capsys.readouterr()

    return run


def test_the_data_is_the_scorers_for_the_chosen_rows(explain, trained, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "BATCH_BYTES", 4000)
    rows[300]["price"] = "dear"
    status, out, _ = explain(write_csv(tmp_path / "r.csv", rows), "--rows", "300-301,2", "--json")
    second, later, bad = map(json.loads, out.splitlines())
    assert status == 0
    for at, found in ((1, second), (299, later)):
        (expected,) = Scorer(trained).explain([rows[at]])
        assert found == {"row": at + 1, "ids": {"row": f"test{at}"}, **expected}
    assert bad.keys() == {"row", "ids", "error"} and "'dear' is not a number" in bad["error"]


def test_the_table_adds_up_and_is_safe_for_a_terminal(explain, rows, tmp_path):
    rows[0] |= {"item": "\x1b[2J", "history": "|".join(40 * ["new"])}
    path = write_csv(tmp_path / "r.csv", rows[:4])
    _, out, _ = explain(path)
    assert re.findall(r"^Row (\d) \(row test\d\)$", out, re.MULTILINE) == ["1", "2", "3"]
    assert r"'\x1b[2J' (unknown)" in out and "40 in all] (40 unknown)" in out and "\x1b" not in out
    assert max(map(len, out.splitlines())) <= 100

    _, out, _ = explain(path, "--rows", "4", "--top", "3")
    *terms, logit, _ = map(
        float, re.findall(r"  ([-+]?\d\.\d{4,})(?:  [-+]+)?$", out, re.MULTILINE)
    )
    assert len(terms) == 5 and "(6 more)" in out and sum(terms) == pytest.approx(logit, abs=3e-4)
    assert abs(terms[1]) >= abs(terms[2]) >= abs(terms[3])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--rows 0", "--rows cannot be '0'"),
        ("--rows 5-2", "--rows cannot be"),
        ("--rows first", "--rows cannot be"),
        ("--rows 604", "has 603 rows, and --rows asks for row 604"),
        ("--max-rejected 0.5", "applies only where data.sql runs"),
    ],
)
def test_a_bad_option_is_named(explain, clicks, words, message):
    status, _, errors = explain(clicks.test, *words.split())
    assert status == 2 and message in errors
