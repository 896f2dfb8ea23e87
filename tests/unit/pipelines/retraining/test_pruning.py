import pytest

from xdeepfm.configs.schema import Retrain
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.retraining import versions


@pytest.mark.parametrize(
    ("period", "records", "samples"), [("1d", 28, 21), ("6h", 112, 21), ("1h", 672, 79)]
)
def test_records_and_logs_are_kept_for_days_whatever_the_period(tmp_path, period, records, samples):
    settings, registry = Retrain(period=period, keep_days=28), Registry(str(tmp_path))
    first = settings.periods.containing(1_772_323_200 * 10**6)
    names = [settings.periods.shift(first, count) for count in range(records + 5)]
    (tmp_path / "logs").mkdir()
    for name in names:
        (folder := tmp_path / "days" / name).mkdir(parents=True)
        (folder / "manifest.json").write_text('{"kind": "day"}')
        (folder / "samples.parquet").touch()
        (tmp_path / f"logs/{name}-check.log").touch()
    versions.prune(registry, settings)
    assert registry.dates() == names[5:]
    assert sorted(path.parent.name for path in tmp_path.rglob("*.parquet")) == names[-samples:]
    logs = sorted(path.name for path in (tmp_path / "logs").iterdir())
    assert logs == [f"{name}-check.log" for name in names[5:]]
