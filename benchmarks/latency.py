"""A Scorer's time for one raw row and for ranking 500 candidates. No row is scored twice."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.csv
from harness import SHAPES, Verdict, measure
from rigs.criteo import COUNTS, IDS, criteo_shaped, write_log

TRAINING_ROWS, SINGLE_ROWS, RANKINGS, CANDIDATES, TURNS = 20_000, 600, 100, 500, 3
CONTEXT = [*COUNTS[:6], *IDS[:13]]  # 19 of Criteo's 39 columns


def export_models(folder: Path) -> None:
    """The demo's model with its 10 fields, and the narrow one with Criteo's 39."""
    if (folder / "criteo/model").exists():
        return
    log = write_log(folder / "criteo.csv", TRAINING_ROWS + RANKINGS * CANDIDATES, criteo_shaped)
    lines = Path(log).read_text().splitlines(keepends=True)
    (folder / "train.csv").write_text("".join(lines[: TRAINING_ROWS + 1]))
    (folder / "new.csv").write_text("".join([lines[0], *lines[TRAINING_ROWS + 1 :]]))
    maps, units = SHAPES["narrow"]
    features = {name: {"kind": "numeric"} for name in COUNTS} | {name: {} for name in IDS}
    tree = {"data": {"train": f"{folder}/train.csv"}, "features": features}
    tree["model"] = {"dim": 10, "cin": {"layers": maps}, "dnn": {"layers": units}}
    (folder / "criteo.yaml").write_text(json.dumps(tree))
    configs = {"demo": ["demo", f"data.generate={TRAINING_ROWS}"], "criteo": ["criteo.yaml"]}
    for name, words in configs.items():
        words += [f"output={folder / name}", "train.epochs=1", "train.nproc=1"]
        command = [sys.executable, "-m", "xdeepfm.jobs.cli", "run", *words]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)


def new_rows(path: Path) -> list[dict]:
    options = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(IDS, "string"), strings_can_be_null=True
    )
    return pyarrow.csv.read_csv(path, convert_options=options).to_pylist()


def rankings(folder: Path) -> list[dict]:
    rows, own = new_rows(folder / "new.csv"), [n for n in [*COUNTS, *IDS] if n not in CONTEXT]
    return [
        {
            "context": {name: rows[start][name] for name in CONTEXT},
            "candidates": [{n: row[n] for n in own} for row in rows[start : start + CANDIDATES]],
            "top_k": 10,
        }
        for start in range(0, len(rows), CANDIDATES)
    ]


def median_seconds(call, requests) -> float:
    times = []
    for request in requests:
        start = time.perf_counter()
        call(request)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def one(folder: Path) -> dict[str, float]:
    from xdeepfm import Scorer

    small, large = Scorer(folder / "demo"), Scorer(folder / "criteo")
    demo_rows = new_rows(folder / "demo/generated/test.csv")[:SINGLE_ROWS]
    criteo_rows = new_rows(folder / "new.csv")[:SINGLE_ROWS]
    return {
        "One row of 10 fields": median_seconds(lambda row: small.score([row]), demo_rows),
        "One row of 39 fields": median_seconds(lambda row: large.score([row]), criteo_rows),
        "Ranking 500 candidates": median_seconds(lambda r: large.rank(**r), rankings(folder)),
    }


def times(folder: Path) -> list[Verdict]:
    export_models(folder)
    turns = [measure(sys.executable, __file__, folder) for _ in range(TURNS)]
    for name in (name for name in turns[0] if not name.endswith("_bytes")):
        print(f"{name}: {statistics.median(turn[name] for turn in turns) * 1e3:.2f} ms")
    return []


if __name__ == "__main__":
    print(json.dumps(one(Path(sys.argv[2]))))
