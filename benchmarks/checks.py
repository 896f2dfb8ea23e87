"""Cuts EB-NeRD's 13 days into hours, and counts the healthy and the broken hours that are refused.

Every hour is checked as it is. Every seventh, which falls at another time on each day, is also
broken in each way. There is no model, so the checks go by the rows alone.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import verdict
from news import COLUMNS, exploded
from rigs.broken_days import faults

from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.retraining import days, measurement


def refusal(config: Config, folder: Path, period: str, rows: pa.Table) -> str:
    """Checks and records an hour that has these rows. Returns its faults, if it has any."""
    registry = Registry(config.output)
    pq.write_table(rows, folder / f"{period}.parquet")
    day = measurement.check_day(config, days.fetch(config, period, None), registry, None)
    registry.write_day(day)
    return "; ".join(day.faults)


def run(source: Path, folder: Path, step: int) -> bool:
    words = [f"data.train={folder}/{{date:%Y-%m-%dT%H}}.parquet", "data.sql=null"]
    config = load_config("ebnerd_light", [*words, f"output={folder}/out", "retrain.period=1h"])
    caught, hours, broken_hours, refused = Counter[str](), 0, 0, 0
    for path in sorted(source.glob("*.parquet")):
        day = exploded(path)
        for hour in range(24):
            period = f"{path.stem}T{hour:02}"
            rows = day.filter(pc.equal(pc.hour(day["impression_time"]), hour))
            if hours and hours % step == 0:
                broken_hours += 1
                for name, (broken, _) in faults(COLUMNS).items():
                    caught[name] += bool(refusal(config, folder, period, broken(rows)))
            if said := refusal(config, folder, period, rows):
                print(f"{period}, healthy: {said}", flush=True)
            hours, refused = hours + 1, refused + bool(said)
    for name, count in caught.items():
        print(f"{name}: {count} of {broken_hours} refused")
    print(f"Healthy hours: {refused} of {hours} refused")
    return verdict("share of healthy hours refused", refused / hours, most=0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a Parquet file for each day")
    parser.add_argument("--step", type=int, default=7, help="between the hours that are broken")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run(arguments.folder, Path(folder), arguments.step))


if __name__ == "__main__":
    main()
