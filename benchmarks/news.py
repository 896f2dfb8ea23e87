"""EB-NeRD's 13 days through `retrain`, with `ebnerd_light`'s aggregates and the default checks.

`replay FOLDER` plots each next day's GAUC for daily retraining, training from scratch and never
retraining. `hourly FOLDER` compares hourly retraining with daily retraining. `checks FOLDER` breaks
each day but the first in many ways, and counts the refusals. The preset's query is applied
beforehand, so that no Spark is needed.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import verdict
from matplotlib.figure import Figure
from replay import in_one_process, without_reports
from rigs.broken_days import Columns, faults
from rigs.days import UNGATED, retrain

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.retraining import days, measurement
from xdeepfm.pipelines.scoring.compare import score_together
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training.distributed.ranks import Ranks

COLUMNS = Columns("clicked", "article", "user_id", "slate_size", "impression_time")
KEPT = ["impression_id", "impression_time", "user_id", "device_type", "is_subscriber"]
WAYS = ("daily retraining", "from scratch each day", "never retrained")


def config_for(logs: str, output: Path, *overrides: str) -> Config:
    words = [f"data.train={logs}.parquet", "data.sql=null", f"output={output}", *overrides]
    return load_config("ebnerd_light", words)


def current(config: Config) -> str:
    """Returns the folder of the version that is current now."""
    registry = Registry(config.output)
    return registry.folder(str(registry.current_name()))


def add_scores(
    comparisons: Sequence[Comparison], config: Config, rows: pa.Table, versions: Sequence[str]
) -> None:
    """Scores rows that the config's output has counted, with the aggregates as of their times."""
    lookups = StoredLookups.read(folder_in(config.output), draft=True)
    models = [Predictor(version, draft=lookups) for version in versions]
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    records = Records(columns, np.arange(len(rows)), len(rows))
    logits = np.stack([each.ranking[:, 0] for each in score_together(models, records, config.data)])
    assert not records.problems
    for comparison in comparisons:
        comparison.add(logits, rows["clicked"].to_numpy(), 1, rows["impression_id"].to_numpy())


def count_outcomes(config: Config, periods: Sequence[str]) -> Counter[str]:
    records = filter(None, map(Registry(config.output).day, periods))
    return Counter("data refused" if day.faults else str(day.outcome) for day in records)


def replay(paths: list[Path], folder: Path, ranks: Ranks, overrides: list[str], plot: Path) -> bool:
    logs, dates = f"{folder}/{{date}}", [path.stem for path in paths]
    daily = config_for(logs, folder / "daily", "retrain.keep=13", *overrides)
    scratch = config_for(logs, folder / "scratch", "retrain.window=13", *UNGATED, *overrides)
    versions: list[str] = []  # of the day before, by way
    scores, seconds = [], []
    for path, date in zip(paths, dates, strict=True):
        pq.write_table(rows := exploded(path), folder / path.name)
        spent = retrain(daily, date, ranks)
        if versions:
            add_scores([scored := Comparison(len(WAYS), True)], daily, rows, versions)
            scores.append([metrics["gauc"] for metrics in scored.result()["metrics"]])
            print(
                date, Registry(daily.output).day(date).outcome, np.round(scores[-1], 4), flush=True
            )
        if date != dates[-1]:
            seconds.append([spent, retrain(scratch, date, ranks, rebuild=True)])
            versions = [current(daily), current(scratch), (versions or [current(daily)])[-1]]

    by_way = np.array(scores).T
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, day_numbers = figure.subplots(), [int(date[-2:]) for date in dates[1:]]
    for way, own in zip(WAYS, by_way, strict=True):
        axes.plot(day_numbers, own, marker="o", label=way)
        print(f"{way}: mean GAUC {own.mean():.4f}")
    axes.set(xlabel="day of May 2023 that is scored", ylabel="GAUC", xticks=day_numbers)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=110)
    warm_seconds, scratch_seconds = np.sum(seconds, 0)
    print(f"Training's CPU seconds: {warm_seconds:.0f} daily, {scratch_seconds:.0f} from scratch")
    return all(
        [
            verdict(
                "days that check refused", count_outcomes(daily, dates)["data refused"], most=0
            ),
            verdict("from scratch less daily", (by_way[1] - by_way[0]).mean(), most=0.002),
            verdict(
                "daily, as a multiple of from-scratch cost",
                warm_seconds / scratch_seconds,
                most=0.25,
            ),
        ]
    )


def hourly(paths: list[Path], folder: Path, ranks: Ranks, overrides: list[str]) -> bool:
    """Scores every row after the first day with the daily and the hourly model of its time.

    Both start cold when the first day ends, on all of that day. A model is taken to be current from
    the end of its period, and both get the same aggregates, so they differ only in their training.
    """
    daily = config_for(f"{folder}/{{date}}", folder / "daily", *overrides)
    words = [f"{folder}/{{date:%Y-%m-%dT%H}}", folder / "hourly", "retrain.period=1h"]
    each_hour = config_for(*words, "retrain.keep=25", *overrides)
    total, seconds, periods = Comparison(2, True), Counter[str](), []

    def run(config: Config, period: str) -> None:
        way, start = Path(config.output).name, time.process_time()
        seconds[f"{way} training"] += retrain(config, period, ranks)
        seconds[f"{way} in all"] += time.process_time() - start

    for path in paths:
        pq.write_table(rows := exploded(path), folder / path.name)
        hours, to_score = pc.hour(rows["impression_time"]), []
        for hour in range(24):
            period, own = f"{path.stem}T{hour:02}", rows.filter(pc.equal(hours, hour))
            pq.write_table(own, folder / f"{period}.parquet")
            if path != paths[0]:
                to_score.append((own, [current(daily), current(each_hour)]))
                run(each_hour, period)
                periods.append(period)
        run(daily, path.stem)
        if path == paths[0]:
            run(config_for(*words, "retrain.window=24", *overrides), f"{path.stem}T23")
            continue
        of_day = Comparison(2, True)
        for own, versions in to_score:
            add_scores([of_day, total], daily, own, versions)
        gaucs = [metrics["gauc"] for metrics in of_day.result()["metrics"]]
        print(f"{path.stem}: GAUC {gaucs[0]:.4f} daily, {gaucs[1]:.4f} hourly", flush=True)

    result = total.result()
    for key in ("auc", "gauc", "logloss"):
        values, gain = [metrics[key] for metrics in result["metrics"]], result["differences"][0]
        low, high = gain[f"{key}_interval"]
        print(
            f"{key}: {values[0]:.4f} daily, {values[1]:.4f} hourly. The difference is "
            f"{gain[key]:+.4f}, between {low:+.4f} and {high:+.4f} (95%)"
        )
    outcomes = count_outcomes(each_hour, periods)
    print("Days:", dict(count_outcomes(daily, [path.stem for path in paths[1:]])))
    print("Hours:", dict(outcomes))
    print("CPU seconds:", {name: round(spent) for name, spent in seconds.items()})
    refused_share = outcomes["data refused"] / len(periods)
    return bool(verdict("share of hours that check refused", refused_share, most=0.02))


def exploded(path: Path) -> pa.Table:
    """What the preset's query makes of a day."""
    slates = pq.read_table(path).combine_chunks()
    shown = slates["article_ids_inview"]
    rows = slates.take(pc.list_parent_indices(shown))
    articles = pc.list_flatten(shown).to_pylist()
    clicks = zip(articles, rows["article_ids_clicked"].to_pylist(), strict=True)
    return pa.table(
        {name: rows[name] for name in KEPT}
        | {"article": articles, "slate_size": pc.list_value_length(rows["article_ids_inview"])}
        | {"clicked": [article in clicked for article, clicked in clicks]}
    )


def checks(paths: list[Path], folder: Path) -> bool:
    """The faults are made in the query's rows, since only those have a label for each article.

    There is no model here, so the checks go by the days alone.
    """
    config = config_for(f"{folder}/{{date}}", folder / "out")
    registry, named, healthy = Registry(config.output), Counter[str](), 0

    def refusal(rows: pa.Table, date: str) -> str:
        pq.write_table(rows, folder / f"{date}.parquet")
        day = measurement.check_day(config, days.fetch(config, date, None), registry, None)
        registry.write_day(day)
        return "; ".join(day.faults)

    for path in paths:
        rows = exploded(path)
        for name, (broken, cause) in faults(COLUMNS).items() if path != paths[0] else ():
            said = refusal(broken(rows), path.stem)
            named[name] += cause in said
            print(f"{path.stem}, {name}: {said or 'NOT REFUSED'}", flush=True)
        said = refusal(rows, path.stem)
        healthy += not said
        print(f"{path.stem}: {said or 'accepted'}", flush=True)
    results = [verdict(f"refused by name, {name}", n, len(paths) - 1) for name, n in named.items()]
    return all([*results, verdict("healthy days accepted", healthy, len(paths))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["replay", "hourly", "checks"])
    parser.add_argument("folder", type=Path, help="with a Parquet file for each day")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--plot", type=Path, default=Path("docs/replay.png"))
    parser.add_argument("--days", type=int, help="use only this many days, from the first")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.parquet"))[: arguments.days]
    if len(paths) < 2:
        parser.error("it takes at least two days")
    with in_one_process() as (folder, ranks), without_reports():
        if arguments.what == "checks":
            passed = checks(paths, folder)
        elif arguments.what == "hourly":
            passed = hourly(paths, folder, ranks, arguments.overrides)
        else:
            passed = replay(paths, folder, ranks, arguments.overrides, arguments.plot)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
