"""What every engine must do. The Spark engine takes the same tests in tests/integration/spark."""

import sys

import pyarrow as pa
import pytest
from support import command

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.pipelines.engine.base import Result, one_row
from xdeepfm.pipelines.engine.local import LocalEngine

SCHEMA = pa.schema({"group": pa.int32(), "order": pa.int64(), "text": pa.string()})


class EngineContract:
    """The tasks are nested functions, since Spark's workers cannot import this module."""

    @pytest.mark.parametrize("include_empty", [False, True])
    def test_a_shuffle_gives_each_group_its_rows_in_order(self, engine, include_empty):
        def send(number):
            yield one_row(group=2, order=-number, text=f"from {number}")
            yield one_row(group=0, order=number, text=f"from {number}")

        def receive(group, batches):
            yield Result((group, [row["text"] for rows in batches for row in rows.to_pylist()]))

        def unordered(_):
            yield one_row(group=2, text="first")

        sent = engine.generate(3, send, SCHEMA)
        sent = sent.union(engine.generate(1, unordered, SCHEMA.remove(1)))
        step = engine.shuffle(sent, ["group", "order"], 4, receive, include_empty=include_empty)
        expected = [
            (0, ["from 0", "from 1", "from 2"]),
            (1, []),
            (2, ["first", "from 2", "from 1", "from 0"]),
            (3, []),
        ]
        assert engine.collect(step) == [each for each in expected if each[1] or include_empty]

    def test_a_cached_step_runs_once_for_its_rows_and_its_results(self, engine, tmp_path):
        def task(number):
            with open(tmp_path / "runs", "a") as file:
                file.write("x")
            yield pa.record_batch({"text": ["a", None, "b", "c"]})
            yield Result(number)

        def read(batches):
            return (Result(batch.to_pydict()) for batch in batches)

        with engine.batch_rows(2), engine.cached(engine.generate(1, task, SCHEMA)) as step:
            assert engine.collect(step) == [0]
            found = engine.collect(engine.map(step.having("text", ["text"]), read))
        assert [text for batch in found for text in batch["text"]] == ["a", "b", "c"]
        assert all(batch.keys() == {"text"} and len(batch["text"]) <= 2 for batch in found)
        assert (tmp_path / "runs").read_text() == "x"

    def test_the_first_tasks_error_is_raised_with_its_status(self, engine):
        def task(number):
            if number >= 2:
                raise RefusedError(f"partition {number}")
            return number

        assert engine.call(2, task) == [0, 1] and engine.call(0, task) == []
        with pytest.raises(RefusedError, match=r"^partition 2$"):
            engine.call(5, task)

    def test_an_error_in_an_earlier_step_reaches_the_driver(self, engine):
        def fail(_):
            raise UserError("bad input")

        with pytest.raises(UserError, match=r"^bad input$"):
            engine.collect(engine.shuffle(engine.generate(1, fail, SCHEMA), ["group"], 1, zip))


class TestLocalEngine(EngineContract):
    @pytest.fixture
    def engine(self):
        return LocalEngine()


def test_the_jobs_that_run_on_both_engines_do_not_import_pyspark():
    script = (
        "import sys; sys.modules['pyspark'] = None; "
        "import xdeepfm.pipelines.preprocess.build, xdeepfm.pipelines.retraining.refresh"
    )
    command(sys.executable, "-c", script)
