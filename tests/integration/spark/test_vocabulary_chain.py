"""Spark and the local engine write the same chain of vocabularies."""

from rigs.vocabularies import Period, grow, version_url
from support import contents

from xdeepfm.pipelines.artifacts import chains
from xdeepfm.pipelines.engine.local import LocalEngine
from xdeepfm.pipelines.engine.spark import SparkEngine
from xdeepfm.pipelines.preprocess import vocabulary


def test_changes_and_compaction_are_sparks_byte_for_byte(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(vocabulary, "RANGE_BYTES", 2**17)
    users = [("user", f"u{number}") for number in range(4000)]
    # The last period evicts most values, reuses their rows, and compacts the chain.
    seen = [users[:3000], users[:3000:50], users[2500:]]
    for name, engine in (("a", SparkEngine(spark)), ("b", LocalEngine())):
        dataset, lengths = None, []
        for number, values in enumerate(seen):
            period = Period(dict.fromkeys(values, 5), hours=25, evict=1)
            dataset = grow(version_url(tmp_path / name, number), dataset, period, engine)
            lengths.append(len(dataset.inherited))
        assert lengths == [0, 1, 0] and dataset.freed
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
