"""A join's files are read without Spark, in one schema, and their bad lines are reported."""

import subprocess
import sys

import pyarrow as pa
import pytest

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.engine.base import NO_COLUMNS, Result
from xdeepfm.pipelines.engine.local import LocalEngine
from xdeepfm.pipelines.readers.records import ColumnRequest
from xdeepfm.pipelines.readers.schemas import ColumnHints
from xdeepfm.pipelines.sources import partitions, side_tables

HINTS = ColumnHints(frozenset({"item", "price"}), frozenset({"item"}))


@pytest.fixture
def open_items(tmp_path, monkeypatch):
    """Two files in a partition each, whose columns differ in type and spelling."""
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 1)
    (tmp_path / "items").mkdir()
    (tmp_path / "items/a.csv").write_text("item,price\n7,2\n8,3\n")
    (tmp_path / "items/b.csv").write_text("Item,price\n007,0.5\nbroken\n")

    def open_items(max_rejected):
        data = Data(train=[str(tmp_path / "items")], max_rejected=max_rejected)
        rejects = str(tmp_path / "rejects")
        return side_tables.open_table(LocalEngine(), data, HINTS, "joins.items.url", "", rejects)

    return open_items


def columns_of(table, *names):
    def task(batches):
        return (Result(pa.table(records.columns)) for records in batches)

    wanted = ColumnRequest(dict.fromkeys(names, "a test"), "")
    with table.mapped(wanted, "the items", task, NO_COLUMNS) as output:
        return pa.concat_tables(table.engine.collect(output)).to_pydict()


def test_partitions_share_one_schema(open_items):
    with open_items(max_rejected=0.5) as table:
        assert (table.column_names, table.rejected) == (["item", "price"], 1)
        assert columns_of(table, "item", "price") == {
            "item": ["7", "8", "007"],
            "price": [2.0, 3.0, 0.5],
        }
        with pytest.raises(UserError, match="the items has no column 'brand'"):
            columns_of(table, "brand")


def test_too_many_bad_lines_are_refused_with_their_file_and_line(open_items):
    message = r"1 of the 4 rows of data\.joins\.items\.url(?s:.*)b\.csv line 3"
    with pytest.raises(UserError, match=message), open_items(max_rejected=0.1):
        pass


def test_the_module_does_not_import_pyspark():
    code = f"import sys, {side_tables.__name__}; sys.exit('pyspark' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
