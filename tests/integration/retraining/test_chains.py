"""Versions that store only what changed score, roll back and are pruned as whole ones are."""

import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from rigs.days import DATES, GENERATED, UNGATED, retrain, write_day
from support import contents

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.configs.schema import Retrain
from xdeepfm.jobs import cli
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, overlay
from xdeepfm.pipelines.artifacts.bundle import CHANGES, NETWORK, TABLES, VOCABULARY, find_bundle
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.retraining import versions
from xdeepfm.pipelines.scoring.onnx import write_onnx
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.training import export

SMALL = [
    *GENERATED,
    *UNGATED,
    "train={epochs: 1, batch_size: 500, device: cpu}",
    "model={dnn: {layers: [8]}, cin: {layers: [2]}}",
    "dataset.min_count=1",
    "export.tables=int8",
    "retrain.evict_days=1",
    "retrain.replay_rows=0",
]


def config_for(logs, output, *more):
    return load_config(
        "demo", [*SMALL, f"data.train={logs}/{{date}}.csv", f"output={output}", *more]
    )


@pytest.fixture(scope="module", autouse=True)
def short_chains():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"SMALLEST_BYTES": 0, "MAX_CHANGES": 100, "MAX_LINKS": 4}.items():
            patch.setattr(chains, name, value)
        yield


@pytest.fixture(scope="module")
def chained(short_chains, one_rank, tmp_path_factory):
    """Three versions in one chain, and the whole bundle that an export would give for each."""
    logs, output, whole = (tmp_path_factory.mktemp(name) for name in ("logs", "chained", "whole"))
    for day in range(6):
        write_day(logs, day, 1500)
    write_bundle, numbers = export._write_bundle, itertools.count()

    def write_both(url, checkpoint, dataset, config, parent, check):
        write_bundle(f"{whole}/{next(numbers)}", checkpoint, dataset, config, None, check)
        write_bundle(url, checkpoint, dataset, config, parent, check)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "_write_bundle", write_both)
        for date in DATES[:3]:
            retrain(config_for(logs, output), date, one_rank, force=True)
    rows = pyarrow.csv.read_csv(logs / f"{DATES[1]}.csv")
    scores = [Scorer(whole / str(number)).score(rows).tolist() for number in range(3)]
    return SimpleNamespace(logs=logs, output=output, whole=whole, rows=rows, scores=scores)


@pytest.fixture
def own(chained, one_rank, tmp_path):
    """A copy of the retraining folder."""
    registry = Registry(str(shutil.copytree(chained.output, tmp_path / "out")))

    def run(day, *more, **options):
        config = config_for(chained.logs, registry.output, *more)
        retrain(config, DATES[day], one_rank, force=True, **options)
        assert registry.current().plan.date == DATES[day]

    return SimpleNamespace(registry=registry, names=list(registry.versions()), run=run)


def links(registry, name):
    """Returns how many links the version's bundle, checkpoint and vocabulary inherit."""
    checkpoint = registry.checkpoint(registry.version(name))
    parts = find_bundle(registry.folder(name)), checkpoint, registry.dataset(name)
    assert all(storage.exists(url) for part in parts for url in part.inherited_urls())
    return [len(part.inherited) for part in parts]


def test_a_server_follows_rollbacks_along_a_chain_with_a_whole_exports_scores(chained, own):
    server = CurrentModel(own.registry.output, allow=())
    for number in (2, 0, 1, 2):
        versions.rollback(own.registry, own.names[number])
        server.load()
        assert links(own.registry, server.model.version) == [number] * 3
        assert server.model.score(chained.rows).tolist() == chained.scores[number]
    ids = find_bundle(own.registry.output).open().overlay[overlay.IDS]
    assert ids.min() == overlay.REMOVED < ids.max()  # so values were both evicted and added


def test_a_copy_has_the_files_of_a_whole_export(chained, tmp_path, capsys):
    assert cli.main(["copy", str(chained.output), str(tmp_path)]) == 0
    assert contents(tmp_path / "model") == contents(chained.whole / "2")
    assert sorted(contents(tmp_path / "model")) == ["manifest.json", NETWORK, TABLES, VOCABULARY]
    for used in (tmp_path, chained.output):
        assert cli.main(["copy", str(chained.output), str(used)]) == 2
        assert "holds a model already" in capsys.readouterr().err


def test_onnx_and_mlflow_take_a_chained_version(chained, tmp_path):
    from xdeepfm.pipelines.tracking import pyfunc

    write_onnx(str(chained.output), str(tmp_path / "graph.onnx"))
    found = Scorer(chained.output, onnx=tmp_path / "graph.onnx").score(chained.rows)
    np.testing.assert_allclose(found, chained.scores[2], atol=1e-5)
    pyfunc.save(find_bundle(str(chained.output)), str(chained.output), str(tmp_path / "model"))
    assert Scorer(tmp_path / "model/data/run").score(chained.rows).tolist() == chained.scores[2]


def test_pruning_keeps_only_what_is_inherited_until_the_chain_is_compacted(chained, own):
    registry, first = own.registry, own.names[0]
    own.run(3, "retrain.keep=1")
    assert list(registry.versions()) == [own.names[2], registry.current_name()]
    assert links(registry, registry.current_name()) == [3] * 3
    left = [Path(path).name for path in contents(Path(registry.folder(first)))]
    assert TABLES in left and not {NETWORK, "manifest.json", "config.yaml"} & set(left)
    with pytest.raises(UserError, match="There is no version"):
        versions.rollback(registry, first)
    assert versions.unused_name(registry, first) not in registry.names()
    assert Scorer(registry.folder(own.names[2])).score(chained.rows).tolist() == chained.scores[2]

    own.run(4, "retrain.keep=1")
    assert links(registry, registry.current_name()) == [0] * 3
    own.run(5, "retrain.keep=1")
    assert registry.names() == list(registry.versions()) and len(registry.names()) == 2


def test_a_killed_prune_offers_no_broken_version(own, tmp_path, monkeypatch):
    own.run(3, "retrain.keep=9")
    own.run(4, "retrain.keep=9")
    own.run(5, "retrain.keep=9")
    unbroken = shutil.copytree(own.registry.output, tmp_path / "unbroken")
    versions.prune(Registry(str(unbroken)), Retrain(keep=1))
    remove = storage.remove_file
    for allowed in itertools.count(1):
        calls = itertools.count()

        def dying(url, calls=calls, allowed=allowed):
            if "/versions/" in url and next(calls) >= allowed:
                raise KeyboardInterrupt
            remove(url)

        monkeypatch.setattr(storage, "remove_file", dying)
        try:
            versions.prune(own.registry, Retrain(keep=1))
            break
        except KeyboardInterrupt:
            for name in own.registry.versions():
                links(own.registry, name)
    assert contents(Path(own.registry.output, "versions")) == contents(unbroken / "versions")


def test_nothing_is_removed_while_a_kept_manifest_is_damaged(own, caplog):
    manifest = Path(own.registry.folder(own.names[2]), "model/manifest.json")
    content = manifest.read_bytes()
    manifest.write_bytes(content[:99])
    versions.prune(own.registry, Retrain(keep=1))
    assert "Older versions' files stay" in caplog.text
    manifest.write_bytes(content)
    assert links(own.registry, own.names[2]) == [2] * 3


def test_the_remedy_for_a_damaged_link_works(chained, own):
    first, _, last = map(own.registry.folder, own.names)
    Path(first, "model", TABLES).unlink()
    with pytest.raises(UserError, match=f"{first}/model/{TABLES} is damaged") as raised:
        Scorer(own.registry.output)
    assert f"`xdeepfm export {last}/config.yaml output={last}`" in str(raised.value)
    assert cli.main(["export", f"{last}/config.yaml", f"output={last}"]) == 0
    assert Scorer(own.registry.output).score(chained.rows).tolist() == chained.scores[2]
    own.run(3)
    assert links(own.registry, own.registry.current_name())[0] == 1


def test_exporting_a_version_again_leaves_what_later_ones_inherit(chained, own):
    middle = own.registry.folder(own.names[1])
    xdeepfm.export(load_config(f"{middle}/config.yaml", [f"output={middle}"]))
    assert not find_bundle(middle).inherited and Path(middle, "model", CHANGES).exists()
    assert Scorer(own.registry.output).score(chained.rows).tolist() == chained.scores[2]


def test_removing_and_adding_a_feature_keeps_the_chain_and_the_scores(chained, own, monkeypatch):
    monkeypatch.setattr(chains, "MAX_LINKS", 9)
    own.run(3, "features.user=null")
    own.run(4)
    folder = own.registry.folder(own.registry.current_name())
    assert len(find_bundle(folder).inherited) == 4
    found = Scorer(folder).score(chained.rows).tolist()
    xdeepfm.export(f"{folder}/config.yaml")
    assert (
        not find_bundle(folder).inherited and Scorer(folder).score(chained.rows).tolist() == found
    )


def test_compare_and_spark_take_a_chained_version(chained, tmp_path, capsys):
    output, log = str(chained.output), str(chained.logs / f"{DATES[1]}.csv")
    assert cli.main(["compare", log, output, str(chained.whole / "2")]) == 0
    assert "+0.0000" in capsys.readouterr().out
    assert cli.main(["predict", "--spark", output, log, str(tmp_path / "scores.parquet")]) == 0
    found = pq.read_table(tmp_path / "scores.parquet")["probability"]
    np.testing.assert_allclose(found, chained.scores[2], atol=1e-6)
