"""The time to open a model whose tables are padded to 1 GB. Usage: opening.py OUTPUT_DIR"""

import dataclasses
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
from harness import hardware

from xdeepfm import Scorer
from xdeepfm.pipelines.artifacts.arrays import BlockedArray
from xdeepfm.pipelines.artifacts.bundle import NETWORK, TABLES, VOCABULARY, Bundle, find_bundle
from xdeepfm.pipelines.scoring.predictor import Predictor

BLOCKS, REPEATS = 250, 3


def padded(original: Bundle, url: str) -> Bundle:
    content = original.open()
    arrays = {
        NETWORK: {name: BlockedArray.of(array) for name, array in content.network.items()},
        TABLES: content.whole_tables(),
        VOCABULARY: content.whole_vocabulary(),
    }
    block = np.random.default_rng(0).random(10**6, np.float32)
    arrays[TABLES]["padding"] = BlockedArray(np.float32, (BLOCKS * len(block),), [block] * BLOCKS)
    bundle = dataclasses.replace(original, url=url, files={}, checksums={}, inherited=[])
    bundle.write(arrays, lambda _: None)
    return bundle


def report(name: str, open_model: Callable[[], object]) -> None:
    clock, cpu = [], []
    for _ in range(REPEATS):
        start = time.perf_counter(), time.process_time()
        model = open_model()
        clock.append(time.perf_counter() - start[0])
        cpu.append(time.process_time() - start[1])
        del model
        gc.collect()
    print(f"{name}: {statistics.median(clock):.2f} s, {statistics.median(cpu):.2f} CPU s")


def main(url: str) -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        bundle = padded(find_bundle(url), os.path.join(folder, "model"))
        unchecked = dataclasses.replace(bundle, checksums={})
        report("Mapped in place, unverified", lambda: Predictor(unchecked, in_place=True))
        report("Verified in place", lambda: Predictor(bundle, in_place=True))
        report("Verified and copied, as a Scorer is", lambda: Scorer(folder))
        first = Scorer(folder)
        report("A further Scorer, which shares the copy", lambda: Scorer(folder))
        del first


if __name__ == "__main__":
    main(sys.argv[1])
