"""A Scorer's time for one raw row and for 500 candidates, beside c87a59b's and ONNX Runtime's.

No row is scored twice in a process.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.csv
from harness import SHAPES, Verdict, measure, verdict
from rigs.criteo import COUNTS, IDS, criteo_shaped, write_log

TRAINING_ROWS, SINGLE_ROWS, RANKINGS, CANDIDATES, TURNS = 20_000, 600, 100, 500, 5
RELEASE = "c87a59b"
ROW, RANKING = "One row of 39 fields", "Ranking 500 candidates"
CONTEXT = [*COUNTS[:6], *IDS[:13]]  # 19 of Criteo's 39 columns


def release(folder: Path) -> tuple[Path, dict[str, str]]:
    """Returns a folder of the earlier release's models, and the variables that select its code."""
    own = folder / RELEASE
    variables = {"PYTHONPATH": f"{own}/source/.package"}
    if not own.exists():
        (own / "source").mkdir(parents=True)
        archive = subprocess.check_output(
            ["git", "archive", RELEASE], cwd=Path(__file__).parents[1]
        )
        subprocess.run(["tar", "-x", "-C", own / "source"], input=archive, check=True)
    export_models(own, **variables)
    return own, variables


def export_models(folder: Path, **variables: str) -> None:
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
        subprocess.run(
            command, cwd=folder, check=True, capture_output=True, env=os.environ | variables
        )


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
        ROW: median_seconds(lambda row: large.score([row]), criteo_rows),
        RANKING: median_seconds(lambda r: large.rank(**r), rankings(folder)),
    }


def with_onnx_runtime(folder: Path) -> dict[str, float]:
    """Times ONNX Runtime on one thread, with every optimisation and rows that are encoded."""
    import onnxruntime

    from xdeepfm import Scorer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "criteo.onnx", options)
    encode = Scorer(folder / "criteo").onnx_inputs
    feeds = {
        ROW: [encode([row]) for row in new_rows(folder / "new.csv")[:SINGLE_ROWS]],
        RANKING: [encode([r["context"] | c for c in r["candidates"]]) for r in rankings(folder)],
    }
    return {
        name: median_seconds(lambda f: session.run(None, f), own) for name, own in feeds.items()
    }


def times(folder: Path) -> list[Verdict]:
    export_models(folder)
    earlier, variables = release(folder)
    words = ["onnx", folder / "criteo", folder / "criteo.onnx"]
    subprocess.run(
        [sys.executable, "-m", "xdeepfm.jobs.cli", *words], check=True, capture_output=True
    )
    turns = [
        {
            "today": measure(sys.executable, __file__, "scorer", folder),
            RELEASE: measure(sys.executable, __file__, "scorer", earlier, **variables),
            "ONNX Runtime": measure(sys.executable, __file__, "onnx", folder),
        }
        for _ in range(TURNS)
    ]
    for side, first in turns[0].items():
        for name in (name for name in first if not name.endswith("_bytes")):
            print(f"{name}, {side}: {statistics.median(t[side][name] for t in turns) * 1e3:.2f} ms")
    return [
        verdict(
            f"{name}, as a share of {RELEASE}'s time",
            statistics.median(turn["today"][name] / turn[RELEASE][name] for turn in turns),
            most=most,
        )
        for name, most in ((ROW, 1 / 3), (RANKING, 1 / 2))
    ]


if __name__ == "__main__":
    print(json.dumps({"scorer": one, "onnx": with_onnx_runtime}[sys.argv[2]](Path(sys.argv[3]))))
