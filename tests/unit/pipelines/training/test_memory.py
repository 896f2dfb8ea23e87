import dataclasses

import pytest
from support import config_of, write_csv

from xdeepfm.configs.schema import Model, Train
from xdeepfm.model.fields import Field
from xdeepfm.model.registry import network_class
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


ROWS = {"user": 1_000_000, "item": 40_000, "shop": 900, "hour": 26}


def network_with(widths, name="xdeepfm"):
    fields = [Field(own, own, rows, dim=widths.get(own)) for own, rows in ROWS.items()]
    fields.append(Field("seen", "item", ROWS["item"], dim=widths.get("item")))
    return network_class(name)(Model(name, 32), fields)


def widths_within(budget, network, fixed=()):
    return memory.fitting_widths(
        network, budget, lambda group: memory.row_bytes(group, Train()).total, fixed
    )


@pytest.mark.parametrize("name", ["xdeepfm", "ffm"])
@pytest.mark.parametrize("share", [0.9, 0.5, 0.26])
def test_the_suggested_widths_fit_and_fall_with_the_rows(name, share):
    budget = share * memory.table_bytes(network_with({}, name), Train()).total()
    widths = widths_within(budget, network_with({}, name))
    assert memory.table_bytes(network_with(widths, name), Train()).total() <= budget
    in_order = [widths.get(own, 32) for own in ROWS]
    assert in_order == sorted(in_order) and widths.keys() <= {"user", "item", "shop"}
    assert widths_within(budget, network_with(widths, name)) == {}


def test_no_width_is_suggested_that_padding_would_undo():
    # A padded row has 4 weights, sums and averages, and a step. So has its first-order weight.
    least = (52 + 52) * sum(ROWS.values()) + 52 * ROWS["item"] + 12 * 28 * ROWS["hour"]
    assert widths_within(least, network_with({})) == {"user": 4, "item": 4, "shop": 4}
    assert widths_within(least - 1, network_with({})) is None
    assert widths_within(least, network_with({}), fixed=["item"]) is None
