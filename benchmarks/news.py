"""EB-NeRD's 13 days through `retrain`, with its preset's query and aggregates and default checks.

`replay FOLDER` plots each next day's GAUC for daily retraining, training from scratch and never
retraining. `checks FOLDER` breaks each day but the first in 11 ways, and counts the refusals.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import verdict
from matplotlib.figure import Figure
from replay import in_one_process
from rigs.broken_days import Columns, faults
from rigs.days import UNGATED, retrain

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.retraining import cycle, days, measurement
from xdeepfm.pipelines.retraining.measurement import compare_on_day
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training.distributed.ranks import Ranks

COLUMNS = Columns("clicked", "article", "user_id", "slate_size", "impression_time")
KEPT = ["impression_id", "impression_time", "user_id", "device_type", "is_subscriber"]
WAYS = ("daily retraining", "from scratch each day", "never retrained")


def gauc(config: Config, date: str, model: str) -> float:
    """On all of a day's rows, once its check has staged them and counted them."""
    draft = StoredLookups.read(folder_in(config.output), draft=True)
    files, models = (
        days.fetched(config.output, config.data, date, None),
        [Predictor(model, None, draft)],
    )
    scored = compare_on_day(
        config.data, Encoder(config.features), files, models, 10**9, False, draft
    )
    return scored.result()["metrics"][0]["gauc"]


def replay(source: Path, folder: Path, ranks: Ranks, overrides: list[str], plot: Path) -> bool:
    dates = sorted(path.stem for path in source.glob("*.parquet"))
    common = [f"data.train={source}/{{date}}.parquet", "retrain.keep=13", *overrides]
    daily = load_config("ebnerd", [*common, f"output={folder}/daily"])
    scratch = load_config(
        "ebnerd", [*common, f"output={folder}/scratch", "retrain.window=13", *UNGATED]
    )
    registry, scores, seconds = Registry(daily.output), [], []
    for date in dates:
        spent = [retrain(daily, date, ranks)]
        if date == dates[-1]:
            cycle.retrain(scratch, date, print, ["check"], rebuild=True)
        else:
            seconds.append([*spent, retrain(scratch, date, ranks, rebuild=True)])
        if date != dates[0]:
            first = registry.folder(next(iter(registry.versions())))
            own = [Registry(each.output).day(date).health["gauc"] for each in (daily, scratch)]
            scores.append([*own, gauc(daily, date, first)])
            print(date, registry.day(date).outcome, np.round(scores[-1], 4), flush=True)

    scores = np.array(scores)
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for way, own in zip(WAYS, scores.T, strict=True):
        axes.plot([int(date[-2:]) for date in dates[1:]], own, marker="o", label=way)
        print(f"{way}: mean GAUC {own.mean():.4f}")
    axes.set(xlabel="day of May 2023 that is scored", ylabel="GAUC", xticks=range(20, 32))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=110)
    print("Training's CPU seconds, daily and from scratch:", np.sum(seconds, 0).round())
    refused = sum(bool(registry.day(date).faults) for date in dates)
    gap = (scores[:, 1] - scores[:, 0]).mean()
    return all(
        [
            verdict("days that check refused", refused, most=0),
            verdict("from scratch less daily", gap, most=0.003),
        ]
    )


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


def checks(source: Path, folder: Path) -> bool:
    """The faults are made in the query's rows, since only those have a label for each article.

    There is no model here, so the checks go by the days alone.
    """
    words = [f"data.train={folder}/{{date}}.parquet", "data.sql=null", f"output={folder}/out"]
    config, named, healthy = load_config("ebnerd", words), Counter[str](), 0
    paths, registry = sorted(source.glob("*.parquet")), Registry(config.output)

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
    parser.add_argument("what", choices=["replay", "checks"])
    parser.add_argument("folder", type=Path, help="with a Parquet file for each day")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--plot", type=Path, default=Path("docs/replay.png"))
    arguments = parser.parse_args()
    with in_one_process() as (folder, ranks):
        if arguments.what == "checks":
            passed = checks(arguments.folder, folder)
        else:
            passed = replay(arguments.folder, folder, ranks, arguments.overrides, arguments.plot)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
