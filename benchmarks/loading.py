"""One rank's loader at a global batch of 65,536, from Parquet to TorchRec's batches.

The loader's own thread is the limit where its readers have cores of their own, as beside a GPU.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
from harness import Verdict, first_release, measure, verdict
from preprocess import COUNTS, IDS, criteo_shaped, write_log

BATCH, BLOCK_ROWS, SHARD_BLOCKS, SHARDS = 65_536, 8192, 40, 10_000
SKIPPED_ROWS, TIMED_ROWS = 2**19, 2**21


def write_shard(folder: Path) -> Path:
    """A full-sized one of Criteo's columns. A split of billions of rows names it many times."""
    import xdeepfm
    from xdeepfm.pipelines.artifacts import dataset_files

    log = write_log(folder / "criteo.csv", 50_000, criteo_shaped)
    words = [f"data.train={log}", "data.separator=,", f"output={folder}/criteo"]
    built = xdeepfm.preprocess(xdeepfm.load_config("criteo", words))
    rows = pq.read_table(next(Path(built.url).glob("*/train/*.parquet")))
    blocks = (rows.slice(700 * number, BLOCK_ROWS) for number in range(SHARD_BLOCKS))
    dataset_files.write_shard(str(folder), "train", 0, rows.schema, blocks)
    return folder / "train/part-00000.parquet"


def one(version: str, path: str, ranks: str) -> dict[str, float]:
    shard = SimpleNamespace(path=Path(path).name, rows=BLOCK_ROWS * SHARD_BLOCKS)
    split = SimpleNamespace(
        rows=SHARDS * shard.rows, block_rows=BLOCK_ROWS, shards=[shard] * SHARDS
    )
    given = str(Path(path).parent), split, BATCH, 0, int(ranks)
    if version == "first":
        from xdeepfm.pipelines.training.batch import Batch
        from xdeepfm.pipelines.training.loader import Loader

        batches = (Batch.of(rows, [*COUNTS, *IDS], []) for rows in Loader(*given).read((0, 0)))
    else:
        from xdeepfm.model.fields import InputLayout
        from xdeepfm.pipelines.training.data.batch import Batch, unread_columns
        from xdeepfm.pipelines.training.data.loader import Loader

        layout = InputLayout([*COUNTS, *IDS], {}, {})
        stream = Loader(*given).read((0, 0), unread=unread_columns(layout.bags, layout))
        batches = (Batch.of(rows, layout) for rows in stream)
    share = BATCH // int(ranks)
    for rows in (SKIPPED_ROWS, TIMED_ROWS):
        start = time.perf_counter(), time.thread_time()
        for _ in itertools.islice(batches, rows // share):
            pass
    spent = time.perf_counter(), time.thread_time()
    names = ("rows", "thread_rows")
    return {name: TIMED_ROWS / (b - a) for name, a, b in zip(names, start, spent, strict=True)}


def beside_first_release(folder: Path) -> list[Verdict]:
    path, found = write_shard(folder), []
    for ranks in (8, 64):
        first = measure(sys.executable, __file__, "first", path, ranks, **first_release(folder))
        now = measure(sys.executable, __file__, "now", path, ranks)
        for name, speeds in (("the first release", first), ("now", now)):
            print(
                f"  one of {ranks}, {name}: {speeds['thread_rows']:,.0f} rows a second of the "
                f"loader's thread; with its readers, {speeds['rows']:,.0f} a second here"
            )
        ratio = now["thread_rows"] / first["thread_rows"]
        found.append(verdict(f"The loader's thread, as one of {ranks} ranks", ratio, least=4))
    return found


if __name__ == "__main__":
    print(json.dumps(one(*sys.argv[2:])))
