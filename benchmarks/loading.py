"""One rank's loader at a global batch of 65,536, from Parquet to the batches that it sends."""

import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.parquet as pq
from harness import Verdict, measure
from rigs.criteo import COUNTS, IDS, criteo_shaped, write_log

BATCH, BLOCK_ROWS, SHARD_BLOCKS, SHARDS = 65_536, 8192, 40, 10_000
SKIPPED_ROWS, TIMED_ROWS = 2**22, 2**23


def write_shard(folder: Path) -> Path:
    """Writes a full-sized shard of Criteo's columns. A split of billions names it many times."""
    import xdeepfm
    from xdeepfm.pipelines.artifacts import dataset_files

    log = write_log(folder / "criteo.csv", 50_000, criteo_shaped)
    words = [f"data.train={log}", "data.separator=,", f"output={folder}/criteo"]
    built = xdeepfm.preprocess(xdeepfm.load_config("criteo", words))
    rows = pq.read_table(next(Path(built.url).glob("*/train/*.parquet")))
    blocks = (rows.slice(700 * number, BLOCK_ROWS) for number in range(SHARD_BLOCKS))
    dataset_files.write_shard(str(folder), "train", 0, rows.schema, blocks)
    return folder / "train/part-00000.parquet"


def one(path: str, ranks: str) -> dict[str, float]:
    """Times the first of so many ranks, by the clock and by the CPU time of its threads."""
    from xdeepfm.model.fields import InputLayout
    from xdeepfm.pipelines.artifacts.dataset import ShardFile, SplitInfo
    from xdeepfm.pipelines.training.data.batch import Batch, prefetched, unread_columns
    from xdeepfm.pipelines.training.data.loader import Loader

    shard = ShardFile(Path(path).name, BLOCK_ROWS * SHARD_BLOCKS)
    split = SplitInfo(SHARDS * shard.rows, 0, 0, BLOCK_ROWS, [shard] * SHARDS)
    layout = InputLayout([*COUNTS, *IDS], {}, {})
    loader = Loader(str(Path(path).parent), split, BATCH, 0, int(ranks))
    ordering_seconds = 0.0

    def jobs() -> Iterator[Callable[[], Batch]]:
        nonlocal ordering_seconds
        for rows in loader.read((0, 0), unread=unread_columns(layout.bags, layout)):
            ordering_seconds = time.thread_time()
            yield functools.partial(Batch.of, rows, layout)

    def clocks() -> dict[str, float]:
        in_order = ordering_seconds + time.thread_time()
        return {"clock": time.perf_counter(), "core": time.process_time(), "in_order": in_order}

    batches, share = prefetched(jobs(), lambda seconds: None), len(loader.slots)
    for rows in (SKIPPED_ROWS, TIMED_ROWS):
        start = clocks()
        sent = sum(batch.sparse.nbytes for batch in itertools.islice(batches, rows // share))
    speeds = {name: TIMED_ROWS / (now - start[name]) for name, now in clocks().items()}
    batches.close()
    return speeds | {"bytes": sent / TIMED_ROWS}


def speeds(folder: Path) -> list[Verdict]:
    path = write_shard(folder)
    for ranks in (1, 8, 64):
        found = measure(sys.executable, __file__, path, ranks)
        print(
            f"Loader, as one of {ranks}, in millions of rows a second: {found['clock'] / 1e6:.2f} "
            f"here, {found['core'] / 1e6:.2f} for each core, and {found['in_order'] / 1e6:.1f} in "
            f"the threads that keep the order. A row's ids take {found['bytes']:.0f} bytes.",
            flush=True,
        )
    return []


if __name__ == "__main__":
    print(json.dumps(one(*sys.argv[2:])))
