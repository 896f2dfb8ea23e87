import dataclasses

from support import config_of, write_csv

from xdeepfm.pipelines.networks.build import network_for
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import memory


def test_a_warm_starts_table_is_compared_with_all_the_rows_that_filled_it(tmp_path, caplog):
    rows = [{"label": n % 2, "user": f"u{n % 300}", "city": n % 5} for n in range(3000)]
    data = {"train": write_csv(tmp_path / "log.csv", rows)}
    config = config_of(output=str(tmp_path), data=data, features={"user": {}, "city": {}})
    dataset = preprocess(config)
    network = network_for(config, dataset)
    # A quiet period: 100 new rows, and the others are replayed.
    replayed = dataset.splits["train"].rows - 100
    quiet = dataclasses.replace(dataset, rows=dataset.rows | {"replayed": replayed})
    memory.advise(config.model.name, network, config.train, quiet, 1, earlier_rows=replayed)
    assert "nearly unique" not in caplog.text
    memory.advise(config.model.name, network, config.train, quiet, 1, earlier_rows=300)
    assert "user is nearly unique" in caplog.text
