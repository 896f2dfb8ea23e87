import pytest

from xdeepfm.configs.loader import preset_names
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.experiments import plots, space, table


def test_commas_vary_a_key_unless_they_are_enclosed():
    overrides = ["a=1,2", "b=[1,2]", "c=[1],[2,3]", "d=,", "e='x,y'", "f={g: 1, h: 2},null"]
    assert space.split_overrides(overrides) == (
        ["b=[1,2]", "d=,", "e='x,y'"],
        {"a": ["1", "2"], "c": ["[1]", "[2,3]"], "f": ["{g: 1, h: 2}", "null"]},
    )


def test_settings_are_ranked_by_validation_alone():
    def result(dim, seed, valid, test):
        metrics = {"valid": {"auc": valid, "logloss": 1}, "test": {"auc": test, "logloss": 1}}
        metrics["best_epoch"] = 2 + int(seed)
        return table.Result({"dim": dim, "seed": seed}, metrics, f"runs/{dim}-{seed}", int(dim))

    rows = table.summarise(
        [result("4", "0", 0.6, 0.9), result("8", "0", 0.6, 0.5), result("8", "1", 0.8, 0.5)], "auc"
    )
    assert [(row.settings["dim"], row.runs, row.scores["valid"]["auc"]) for row in rows] == [
        ("8", 2, table.Score(0.7, pytest.approx(0.02**0.5))),
        ("4", 1, table.Score(0.6, None)),
    ]
    assert (rows[0].folder, rows[0].parameters, rows[0].best_epoch) == ("runs/8-1", 8, 2.5)


def test_keys_that_end_alike_get_labels_that_differ():
    keys = ["train.deep.lr", "train.wide.lr", "model.dim"]
    assert list(plots.short_names(keys).values()) == ["deep.lr", "wide.lr", "dim"]


def test_the_third_study_has_a_curve_for_each_of_the_papers_factors():
    rows = [
        {
            "layers": point["model.cin.layers"].replace(" ", ""),
            "activation": point.get("model.cin.activation", "identity"),
        }
        for point in space.grid_points(space.read_grids(load_config("study_cin").sweep, [], {}))
    ]
    assert {name: list(curve) for name, curve in plots.curves(rows).items()} == {
        "layers: depth": ["1", "2", "3", "4"],
        "layers: width": ["20", "40", "100", "200"],
        "activation": ["identity", "relu", "sigmoid", "tanh"],
    }


@pytest.mark.parametrize("study", [name for name in preset_names() if name.startswith("study")])
def test_a_study_runs_on_any_base(study):
    points = space.grid_points(space.read_grids(load_config(study).sweep, [], {"seed": ["7"]}))
    configs = [
        load_config(study, ["base=adult", *(f"{key}={value}" for key, value in point.items())])
        for point in points
    ]
    assert len({str(config.model) for config in configs}) == len(points) >= 3
    assert all(config.seed == 7 and "age" in config.features for config in configs)
    for config in configs:
        train = config.train
        assert train.batch_size == 4096
        assert {(part.optimizer, part.lr) for part in (train.dense, train.deep, train.wide)} == {
            ("adam", 0.001)
        }
        assert (config.model.dnn.dropout == 0.5) == (config.model.name == "pnn")
