"""Takes a generated log from raw text to a served model, killing an executor and a node on the way.

Each size has a folder, whose results.json gains each stage as it ends. Run the same command again
to continue. With two sizes, the larger is compared with the smaller, and with that one's plan.
"""

import argparse
import dataclasses
import itertools
import json
import logging
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import large_audit
import large_stages
from harness import Verdict, hardware, verdict
from large_meter import measuring
from large_stages import EXECUTORS, NODES, Facts, Run, in_new_process
from tabulate import tabulate

from xdeepfm.pipelines.runtime.memory import host_bytes

STAGES: dict[str, Callable[[Run], Facts]] = {
    "generate": large_stages.generate,
    "first-day": large_stages.first_day,
    "check": large_stages.check,
    "preprocess": large_stages.preprocess,
    "train": large_stages.train,
    "audit": lambda run: in_new_process(large_audit.audit, run),  # the gate removes the shards
    "export": large_stages.export,
    "gate": large_stages.gate,
    "predict": large_stages.predict,
    "serve": large_stages.serve,
}
JUDGED = ("check", "preprocess", "train", "export", "gate", "predict", "serve")
LEAST_ROWS, LEARNING_ROWS, FULL_ROWS = 20_000, 10_000_000, 100_000_000
Results = dict[str, Facts]  # by stage: its cost and what it found


def read_results(run: Run) -> Results:
    path = run.folder / "results.json"
    return json.loads(path.read_text()) if path.exists() else {}


def run_stages(run: Run, chosen: list[str]) -> Results:
    """Runs the chosen stages that have not finished."""
    results = read_results(run)
    for before, name in itertools.pairwise([None, *STAGES]):
        if name in results or name not in chosen:
            continue
        if before and before not in results:
            sys.exit(f"Run the stage {before} before {name}, at {run.rows:,} rows.")
        print(f"{run.rows:,} rows: {name}", flush=True)
        shutil.rmtree(run.scratch, ignore_errors=True)
        run.scratch.mkdir(parents=True)
        if not results:
            run.write_config()
        unfinished = run.folder / f"{name}.unfinished"
        is_continued = unfinished.exists()
        unfinished.touch()
        with measuring(run.folder, run.scratch) as cost:
            facts = STAGES[name](run)
        results[name] = {**cost, **facts, "is_continued": is_continued}
        (run.folder / "results.json").write_text(json.dumps(results, indent=2))
        unfinished.unlink()
        print(f"  {cost['seconds']:.0f} s; {json.dumps(facts)}", flush=True)
    shutil.rmtree(run.scratch, ignore_errors=True)
    return results


def remove_large_files(run: Run) -> None:
    """Removes all but the results and the files from which a plan is made."""
    for folder in (run.folder / "log", run.candidate / "checkpoints", run.candidate / "model"):
        shutil.rmtree(folder, ignore_errors=True)


def show(run: Run, results: Results) -> None:
    sizes = ("memory_bytes", "mapped_bytes", "disk_bytes")
    lines = [
        [
            name + " (continued)" * own["is_continued"],
            own["seconds"],
            *(own[k] / 1e9 for k in sizes),
        ]
        for name, own in results.items()
    ]
    titles = [f"{run.rows:,} rows", "Seconds", "Memory, GB", "Mapped files, GB", "Disk, GB"]
    print(f"\n{tabulate(lines, titles, floatfmt=['', '.0f', '.2f', '.2f', '.2f'])}\n", flush=True)


def judge(run: Run, results: Results) -> list[Verdict]:
    log, audit, trained, scores = (results[n] for n in ("generate", "audit", "train", "predict"))
    steps = audit["epoch_steps"]
    faults = {
        "Rows that the dataset has too many or too few": abs(audit["rows"] - log["rows"]),
        "Difference between the log's checksum and the dataset's": abs(
            audit["checksum"] - log["checksum"]
        ),
        "Ids that training never looked up": abs(audit["vocabulary_ids"] - audit["trained_ids"]),
        "Steps beyond one epoch, or that left no trace": abs(trained["last_step"] - steps)
        + abs(audit["steps_with_a_trace"] - steps),
    }
    found = [
        verdict("Executors lost", results["preprocess"]["lost_executors"], 1, 1),
        verdict("Steps after resuming", steps - (trained["resumed_step"] or steps), least=1),
        *(verdict(name, count, most=0) for name, count in faults.items()),
        verdict("Versions promoted", results["gate"]["is_promoted"], least=1),
        verdict("Served less offline scores", results["serve"]["largest_difference"], most=1e-6),
    ]
    model, true, additive = (scores[f"{name}_auc"] for name in ("model", "true", "additive"))
    print(f"AUC: {model:.4f}; the true probabilities' {true:.4f}; the best additive {additive:.4f}")
    if run.rows < LEARNING_ROWS:  # too few for the interactions
        share = (model - 0.5) / (additive - 0.5)
        found.append(verdict("Share found of the additive effects' AUC", share, least=0.5))
    else:  # the pair alone would give about half
        share = (model - additive) / (true - additive)
        found.append(verdict("Share found of the interactions' AUC", share, least=0.8))
        found.append(verdict("AUC short of the true probabilities'", true - model, most=0.02))
    if run.rows >= FULL_ROWS:
        found.append(verdict("Million ids", audit["vocabulary_ids"] / 1e6, least=50))
        found.append(verdict("GB of tables and state", trained["checkpoint_bytes"] / 1e9, least=8))
    return found


def judge_growth(small: Results, large: Results) -> list[Verdict]:
    def ratio(stage: str, key: str) -> float:
        return large[stage][key] / small[stage][key]

    def growth(key: str) -> float:
        return large["train"][key] - small["train"][key]

    most = 1.1 * ratio("generate", "rows")
    totals = [sum(results[name]["seconds"] for name in JUDGED) for results in (small, large)]
    # The tables are padded in memory, and a save may copy them.
    by_tables = growth("memory_bytes") / growth("checkpoint_bytes")
    return [
        *(verdict(f"Growth in time, {name}", ratio(name, "seconds"), most=most) for name in JUDGED),
        verdict("Growth in time, all stages", totals[1] / totals[0], most=most),
        verdict("Training's added memory, for each added byte of tables", by_tables, most=2.5),
        *(
            verdict(f"Growth in memory, {name}", ratio(name, "memory_bytes"), most=1.25)
            for name in JUDGED
            if name != "train"
        ),
    ]


def make_plan(small: Run, large: Run) -> Facts:
    from xdeepfm.pipelines.config import load_config
    from xdeepfm.pipelines.planning.estimate import Hardware, estimate

    logging.disable(logging.WARNING)  # TorchRec's planner logs a line for each table
    machines = Hardware(
        device="cpu",
        executors=EXECUTORS,
        executor_cores=1,
        ranks=NODES,
        ranks_per_node=1,
        host_bytes=host_bytes() // NODES,
    )
    config = load_config(str(large.config), [f"output={small.registry.output}"])
    return dataclasses.asdict(estimate(config, large.rows, machines))


def judge_plan(small: Run, large: Run, results: Results) -> list[Verdict]:
    """Compares the small run's plan, which expects no fault, with the large run and its kills."""
    plan = in_new_process(make_plan, small, large)
    (large.folder / "plan.json").write_text(json.dumps(plan, indent=2))
    actual = {
        **{
            f"{name}_seconds": results[name]["seconds"]
            for name in ("preprocess", "train", "export")
        },
        "scratch_bytes": results["preprocess"]["scratch_bytes"],
        "dataset_bytes": results["preprocess"]["dataset_bytes"],
        "checkpoint_bytes": results["train"]["checkpoint_bytes"],
        "bundle_bytes": results["export"]["bundle_bytes"],
        "table_rows": results["audit"]["table_rows"],
        "rank_bytes": results["train"]["process_bytes"],
    }
    return [
        verdict(
            f"The plan's error in {key} ({plan[key]:,.0f} planned, {value:,.0f} measured)",
            abs(plan[key] / max(1, value) - 1),
            most=0.3,
        )
        for key, value in actual.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="100 million rows need about 50 GB there")
    parser.add_argument("--rows", type=int, nargs="+", default=[LEARNING_ROWS, FULL_ROWS])
    parser.add_argument("--stages", nargs="+", default=list(STAGES), choices=STAGES)
    parser.add_argument(
        "--first-day-rows",
        type=int,
        default=50_000,
        help="the rows of the version that the gate compares with, or 0 for no such version",
    )
    arguments = parser.parse_args()
    if min(arguments.rows) < LEAST_ROWS:
        parser.error(f"--rows must be at least {LEAST_ROWS:,}")
    print(f"{hardware()}, {host_bytes() / 1e9:.0f} GB of memory", flush=True)

    sizes, finished, found = sorted(set(arguments.rows)), [], []
    for rows in sizes:
        run = Run(arguments.folder.resolve() / str(rows), rows, arguments.first_day_rows)
        results = run_stages(run, arguments.stages)
        show(run, results)
        if results.keys() == STAGES.keys():
            found += judge(run, results)
            finished.append((run, results))
            if rows != sizes[-1]:
                remove_large_files(run)
    for (small, before), (large, after) in itertools.pairwise(finished):
        print(f"\nFrom {small.rows:,} to {large.rows:,} rows:")
        found += judge_growth(before, after) + judge_plan(small, large, after)
    sys.exit(not all(found))


if __name__ == "__main__":
    main()
