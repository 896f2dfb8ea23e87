"""Preprocessing generated Criteo-shaped logs, beside a bare conversion to Parquet and FuxiCTR."""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import hard_inputs
from harness import Verdict, hardware, measure, verdict
from rigs.criteo import COUNTS, IDS, all_distinct, criteo_shaped, write_log

FILES = 2_000
PARTS = ("conversion", "growth", "shuffle", "vocabulary", "memory")


def with_spark(task: str, path: str, output: str, *overrides: str) -> dict[str, float]:
    """Seconds after Spark has started, with a 2 GB heap that the driver and its executor share."""
    from xdeepfm.configs.schema import Spark
    from xdeepfm.pipelines.config import load_config
    from xdeepfm.pipelines.engine.session import spark_session
    from xdeepfm.pipelines.preprocess.build import preprocess

    events = Path(output).with_name(f"{Path(output).name}-events")
    events.mkdir()
    conf = {"spark.eventLog.enabled": "true", "spark.eventLog.dir": str(events)}
    conf |= {"spark.eventLog.compress": "false", "spark.eventLog.rolling.enabled": "false"}
    with spark_session(Spark(conf={"spark.driver.memory": "2g", **conf})) as spark:
        start = time.perf_counter()
        if task == "convert":
            schema = ", ".join(
                [f"{name} long" for name in ["label", *COUNTS]] + [f"{name} string" for name in IDS]
            )
            spark.read.csv(path, schema, header=True).write.parquet(output)
            return {"seconds": time.perf_counter() - start}
        words = [f"data.train={path}", f"output={output}", *overrides]
        if task in ("criteo", "shuffle"):
            config = load_config("criteo", [*words, "data.separator=,"])
        else:
            config = load_config(task, words)
        if task != "shuffle":
            values = max(field.table_rows - 2 for field in preprocess(config).fields.values())
            return {"seconds": time.perf_counter() - start, "values": values}
        shards = _shuffle_only(lambda: preprocess(config))
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "shards": shards, "shuffled": _shuffled_bytes(events)}


class _StoppedError(Exception):
    """Ends a job early, with its number of shards."""


def _shuffle_only(job: Callable[[], object]) -> int:
    """Runs all of a job's shuffles, but writes only its first shard, since thousands of tiny ones
    would take minutes. Returns how many there would be."""
    from xdeepfm.pipelines.engine.spark import SparkEngine

    shuffle = SparkEngine.shuffle

    def first_only(engine, frame, by, groups, *others, **options):
        step = shuffle(engine, frame, by, groups, *others, **options)
        if by == ["shard"]:
            step.with_reports().take(1)
            raise _StoppedError(groups)
        return step

    with mock.patch.object(SparkEngine, "shuffle", first_only):
        try:
            job()
        except _StoppedError as stopped:
            return stopped.args[0]
    sys.exit("The job wrote its shards in some other way.")


def _shuffled_bytes(events: Path) -> int:
    """From Spark's own log of its tasks."""
    (log,) = events.glob("local-*")
    with log.open() as lines:
        tasks = (json.loads(line).get("Task Metrics") for line in lines)
        return sum(task["Shuffle Write Metrics"]["Shuffle Bytes Written"] for task in tasks if task)


def _start_ray(cores: int) -> None:
    """Starts Ray on loopback alone.

    Its API server is left out, since that asks the clouds' metadata services where it runs, even
    with the dashboard and the usage statistics off.
    """
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(address="local", num_cpus=cores, include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False


def with_fuxictr(path: str, output: str, rows: str) -> dict[str, float]:
    """Its quickest set-up: it only scales the numbers, holds out no rows, does not shuffle, and
    writes Parquet in blocks. The start of Ray is not timed, as that of Spark is not."""
    cores = len(os.sched_getaffinity(0))
    _start_ray(cores)
    from fuxictr.preprocess import FeatureProcessor, build_dataset

    columns = [
        {
            "name": COUNTS,
            "active": True,
            "dtype": "float",
            "type": "numeric",
            "fill_na": 0,
            "normalizer": "StandardScaler",
        },
        {"name": IDS, "active": True, "dtype": "str", "type": "categorical", "fill_na": ""},
    ]
    start = time.perf_counter()
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, "bench", output)
    block_rows = min(500_000, int(rows) // cores)
    with mock.patch("os.cpu_count", return_value=2 * cores):  # it would use only half the cores
        build_dataset(processor, train_data=path, min_categr_count=10, data_block_size=block_rows)
    seconds = time.perf_counter() - start
    import pyarrow.dataset

    assert pyarrow.dataset.dataset(f"{output}/bench/train").count_rows() == int(rows)
    return {"seconds": seconds}


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ours: dict[int, dict] = {}  # by the log's rows

    def run(self, task: str, path: Path, *overrides: str, python: str = sys.executable) -> dict:
        """`task` is a config, "shuffle", "convert" or "fuxictr"."""
        with tempfile.TemporaryDirectory(dir=self.folder) as output:
            result = measure(python, __file__, task, path, f"{output}/out", *overrides)
        worker = f", a Python worker {result['worker_bytes'] / 2**20:.0f} MB"
        print(
            f"{Path(task).stem:10} {path.stem:>22}: {result['seconds']:6.1f} s, peak "
            f"{result['tree_bytes'] / 1e9:.1f} GB{worker if result['worker_bytes'] else ''}",
            flush=True,
        )
        return result

    def config(self, name: str, **tree: object) -> str:
        (self.folder / f"{name}.yaml").write_text(json.dumps(tree))
        return str(self.folder / f"{name}.yaml")

    def ours(self, rows: int) -> dict:
        if rows not in self._ours:
            self._ours[rows] = self.run("criteo", self.log(rows))
        return self._ours[rows]

    def log(self, rows: int) -> Path:
        path = self.folder / f"{rows:,} rows.csv".replace(",", "_")
        return path if path.exists() else write_log(path, rows, criteo_shaped)


def conversion(bench: Bench, rows: int, peers: str | None) -> list[Verdict]:
    ours, bare = bench.ours(rows)["seconds"], bench.run("convert", bench.log(rows))["seconds"]
    found = [verdict("time, as a multiple of a bare conversion", ours / bare, most=1)]
    if peers:
        fuxictr = bench.run("fuxictr", bench.log(rows), str(rows), python=peers)["seconds"]
        print(f"time over FuxiCTR's: {ours / fuxictr:.3g}", flush=True)
    return found


def growth(bench: Bench, rows: int) -> list[Verdict]:
    large, scattered = bench.log(rows), bench.folder / f"{FILES} files"
    scattered.mkdir()
    with large.open("rb") as lines:
        header = next(lines)
        for number in range(FILES):
            own = itertools.islice(lines, -(-rows // FILES))
            (scattered / f"{number:04}.csv").write_bytes(b"".join([header, *own]))
    runs = [bench.ours(rows // 10), bench.ours(rows), bench.run("criteo", scattered)]
    tenth, whole, many = (run["seconds"] for run in runs)
    worker = max(run["worker_bytes"] for run in runs) / 2**20
    return [
        verdict("time for ten times the rows", whole / tenth, most=11),
        verdict(f"time for {FILES:,} files, as a multiple of one", many / whole, most=1.5),
        verdict("a Python worker's MB", worker, most=384),
    ]


def shuffle(bench: Bench, rows: int) -> list[Verdict]:
    """A task's rows are spread as thinly as they would be with 4 billion in all."""
    few, many = (
        bench.run("shuffle", bench.log(rows), f"dataset.shard_rows={size}")
        for size in (int(0.8 * rows / 5.9), rows // 6498)
    )
    name = f"shuffled bytes with {many['shards']:,} shards, as a multiple of {few['shards']}"
    print(f"  {many['shuffled'] / 1e6:,.0f} and {few['shuffled'] / 1e6:,.0f} MB are shuffled")
    return [verdict(name, many["shuffled"] / few["shuffled"], most=1.3)]


def vocabulary(bench: Bench, distinct: int) -> list[Verdict]:
    rows = int(distinct * 1.02)  # a hundredth goes to validation
    data = {"split": {"valid": 0.01, "test": 0.0}}
    config = bench.config("distinct", data=data, features={"C1": {"min_count": 1}})
    values = bench.run(config, write_log(bench.folder / "distinct.csv", rows, all_distinct))[
        "values"
    ]
    name = "millions of values in one vocabulary, on a 2 GB heap"
    return [verdict(name, values / 1e6, least=distinct / 1e6)]


def memory(bench: Bench) -> list[Verdict]:
    """A job with many features asks Spark for more than the 384 MB that any other may use."""
    from xdeepfm.pipelines.engine.base import worker_megabytes

    found = []
    for name, (path, tree) in hard_inputs.write_all(bench.folder).items():
        peak = bench.run(bench.config(name, **tree), path)["worker_bytes"] / 2**20
        allowed = worker_megabytes(len(tree["features"]))
        found.append(verdict(f"a Python worker's MB for {name}", peak, most=allowed))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--distinct", type=int, default=20_000_000)
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        parts = {
            "conversion": lambda: conversion(bench, arguments.rows, arguments.peers),
            "growth": lambda: growth(bench, arguments.rows),
            "shuffle": lambda: shuffle(bench, arguments.rows // 5),
            "vocabulary": lambda: vocabulary(bench, arguments.distinct),
            "memory": lambda: memory(bench),
        }
        met = [each for name in arguments.only for each in parts[name]()]
    sys.exit(not all(met))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(
            json.dumps(
                with_fuxictr(*sys.argv[3:])
                if sys.argv[2] == "fuxictr"
                else with_spark(*sys.argv[2:])
            )
        )
    else:
        main()
