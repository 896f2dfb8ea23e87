"""Side tables that change, break or are damaged, through `refresh` and retraining."""

import shutil

import numpy as np
import pytest
from rigs import shop, shop_run
from rigs.days import UNGATED, retrain
from rigs.server import metrics_of
from rigs.shop_run import without
from support import (
    contents,
    flip_a_bit,
    read_split,
    read_vocabulary,
    write_csv,
)

import xdeepfm
from xdeepfm import Scorer, UserError
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.features.bags import MISSING
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.retraining import cycle
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.export import export

without_spark = shop_run.without_spark
pytestmark = pytest.mark.usefixtures("without_spark")
ITEMS = [{"item": n, "category": "wxyz"[n % 4], "price": 5 + n % 40} for n in range(300)]
RECODED = [row | {"category": "wxyz"[(row["item"] + 1) % 4]} for row in ITEMS]
RENAMED = [without([row], "price")[0] | {"list_price": row["price"]} for row in ITEMS]
REQUESTS = [{"item": n} for n in range(300)]


def item_log(day):
    draw = np.random.default_rng(day)
    return [
        {"time": shop.START + day * shop.DAY + 40 * n, "item": item}
        | {"clicked": int(draw.random() < 0.1 + 0.25 * (item % 4))}
        for n, item in enumerate(draw.integers(0, 300, 2000).tolist())
    ]


def items_config(folder, *overrides):
    data = {"train": f"{folder}/{shop.DATES[0]}.csv", "label": "clicked", "time": "time"}
    data["joins"] = {"items": {"url": f"{folder}/items", "key": "item"}}
    tree = {"output": f"{folder}/run", "data": data, "model": {"name": "lr"}}
    tree["features"] = {"category": {}, "price": {"kind": "numeric"}}
    tree["train"] = {"device": "cpu", "epochs": 1, "batch_size": 100}
    return xdeepfm.load_config(tree, overrides)


def write_items(folder, rows):
    write_csv(folder / "items/part-0.csv", rows)


@pytest.fixture(scope="module")
def saved_items(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("items") / "now"
    (folder / "items").mkdir(parents=True)
    (folder / "items/_SUCCESS").touch()
    write_items(folder, ITEMS)
    for day, date in enumerate(shop.DATES[:2]):
        write_csv(folder / f"{date}.csv", item_log(day))
    preprocess(config := items_config(folder))
    stages.train(config, one_rank)
    export(config)
    return folder, shutil.copytree(folder, folder.with_name("saved"))


@pytest.fixture
def items(saved_items):
    """A run with one side table. Its path stays the same, since fingerprints include it."""
    folder, saved = saved_items
    shutil.rmtree(folder)
    return shutil.copytree(saved, folder)


def test_a_broken_or_unfinished_side_table_is_refused_and_the_lookups_stay(items):
    config, before = items_config(items), contents(items / "run/lookups/parts")
    scores = Scorer(items / "run").score(REQUESTS)
    new_keys = [row | {"item": f"sku-{row['item']}"} for row in ITEMS]
    for rows, cause in ((new_keys, "0% of a sample"), (RENAMED, "column 'price'.*list_price")):
        write_items(items, rows)
        with pytest.raises(UserError, match=f"{cause}.*--force") as raised:
            xdeepfm.refresh(config)
        assert raised.value.status == 3

    (items / "items/_SUCCESS").rename(items / "items/_temporary")
    with pytest.raises(UserError, match=r"unfinished: .*_temporary is there"):
        xdeepfm.refresh(config)
    (items / "items/_temporary").unlink()
    with pytest.raises(UserError, match=r"unfinished: .* has no _SUCCESS"):
        xdeepfm.refresh(config)
    assert contents(items / "run/lookups/parts") == before
    assert Scorer(items / "run").score(REQUESTS).tolist() == scores.tolist()

    xdeepfm.refresh(config, force=True)
    found = Scorer(items / "run").onnx_inputs(REQUESTS)
    assert set(found["ids:price"][:, 0]) == {MISSING} and len(np.unique(found["ids:category"])) == 4


def test_an_unreadable_row_costs_itself_and_past_rows_keep_their_snapshot(items, caplog):
    def categories(scorer, rows):
        return scorer.onnx_inputs(rows)["ids:category"][:, 0].tolist()

    scorer, past = Scorer(items / "run"), [row | {"time": shop.START} for row in REQUESTS]
    old, dataset = categories(scorer, REQUESTS), StoredDataset.read(f"{items}/run/dataset")
    trained = read_split(dataset.url, "train").sort_by("ids:category")["ids:category"]
    write_items(items, [RECODED[0] | {"price": "ask us"}, *RECODED[1:]])
    xdeepfm.refresh(items_config(items))
    assert "1 of the table's 300 rows cannot be read" in caplog.text
    assert categories(scorer, REQUESTS) == [MISSING, *old[2:], old[0]]
    assert categories(scorer, past) == old

    again = preprocess(items_config(items, "overwrite=true"))
    assert again.fingerprint != dataset.fingerprint and again.lookups.match_rates == {"items": 1}
    assert read_split(again.url, "train").sort_by("ids:category")["ids:category"] == trained
    assert read_vocabulary(again.url) == read_vocabulary(items.with_name("saved") / "run/dataset")
    xdeepfm.refresh(items_config(items), forget_snapshots=True)
    assert categories(scorer, past) == categories(scorer, REQUESTS)


def test_damaged_lookups_are_refused_tried_again_and_rebuilt(items):
    def metric(name):
        return metrics_of(server)[f"xdeepfm_{name}",]

    server, manifest = CurrentModel(f"{items}/run", allow=()), items / "run/lookups/manifest.json"
    server.load()
    scores = server.model.score(REQUESTS).tolist()
    write_items(items, RECODED)
    xdeepfm.refresh(items_config(items))
    (part,) = (items / "run/lookups/parts").iterdir()
    content = part.read_bytes()
    flip_a_bit(part)
    server.try_reload()
    assert metric("serving_load_failing") == metric("lookup_load_failures_total") == 1
    assert server.model.score(REQUESTS).tolist() == scores
    with pytest.raises(UserError, match=f"{part.name} is damaged.*--rebuild"):
        xdeepfm.refresh(items_config(items))

    part.write_bytes(content)
    server.try_reload()
    newer = server.model.score(REQUESTS).tolist()
    assert metric("serving_load_failing") == 0 and newer != scores
    part.write_bytes(b"")
    manifest.write_bytes(b"")
    assert server.model.score(REQUESTS).tolist() == newer
    xdeepfm.refresh(items_config(items), rebuild=True)
    assert Scorer(items / "run").score(REQUESTS).tolist() == newer


def test_retraining_refuses_a_cut_table_and_keeps_each_days_own(items, one_rank, capsys):
    """The log has no time here, so a row's day decides its snapshot."""
    words = [f"data.train={items}/{{date}}.csv", f"output={items}/daily", "data.time=null"]
    config = items_config(items, *words, *UNGATED, "retrain.window=2", "retrain.repeat_days=true")
    registry = Registry(config.output)
    retrain(config, shop.DATES[0], one_rank)
    before = contents(items / "daily/lookups/parts")
    write_items(items, ITEMS[:3])
    retrain(config, shop.DATES[1], one_rank)
    assert "has 3 keys, where it had 300" in capsys.readouterr().out
    assert registry.day(shop.DATES[1]).faults and contents(items / "daily/lookups/parts") == before

    write_items(items, ITEMS[:270])
    assert cycle.next_stage(config, shop.DATES[1]) == "check"
    cycle.retrain(config, shop.DATES[1], print, ["check", "preprocess"])
    unmatched = sum(row["item"] >= 270 for row in item_log(1))
    dataset = registry.dataset(registry.day(shop.DATES[1]).plan.name)
    assert dataset.lookups.match_rates["items"] == pytest.approx(1 - unmatched / 4000)
