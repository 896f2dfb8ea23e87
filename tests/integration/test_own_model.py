"""A user's own model: its options, who may import it, and retraining with it."""

import sys

import pytest
from rigs.days import DATES, UNGATED, retrain
from rigs.outcomes import CONFIG, OWN_MODEL, outcome_rows, write_own_model
from support import write_csv

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.training import stages

NAMED = f"model.name={OWN_MODEL}"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Puts the model in the working folder, which is not on the path."""
    write_own_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "my_models.py"
    sys.modules.pop("my_models", None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([NAMED, "model.options.unit=3"], "Did you mean 'model.options.units'"),
        ([NAMED, "model.options.units=0"], "model.options.units must be at least 1"),
        ([NAMED, "model.options.units=many"], "model.options.units takes .*'many'"),
        ([NAMED, "model.cin.layers=[4]"], "model.cin.layers does not apply to my_models:GatedDNN"),
        (["model.options.units=3"], "does not apply to xdeepfm"),
        (["model.name=my_models:Gated"], "called 'Gated'. Did you mean 'GatedDNN'"),
        (["model.name=my_models:MLP"], "no subclass of xdeepfm.model.Network"),
        (["model.name=no_such.module:X"], "cannot import no_such.module"),
        (["model.name=my_models.py:GatedDNN:x"], "as package.module:Class"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_its_name_and_options_are_checked_with_the_config(module, words, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", words)


def test_an_edited_class_is_refused_by_name(module, outcomes, one_rank):
    config = load_config(outcomes.config, [NAMED, "output=run", "train.epochs=1"])
    assert config.model.options == {"units": 8}
    stages.train(config, one_rank)
    xdeepfm.export(config)
    module.write_text(module.read_text().replace("self.options.units", "1 + self.options.units"))
    del sys.modules["my_models"]
    with pytest.raises(UserError, match=r"GatedDNN has changed since .* gate.0.bias"):
        xdeepfm.export(config)
    with pytest.raises(UserError, match="do not fit my_models:GatedDNN as it is now"):
        xdeepfm.Scorer("run", allow=OWN_MODEL)


def test_a_run_keeps_its_options_but_never_names_the_class_itself(module, outcomes, one_rank):
    words = ["output=run", "train.epochs=1"]
    stages.train(load_config(outcomes.config, [NAMED, *words]), one_rank)
    module.write_text(module.read_text().replace("option(8,", "option(12,"))
    del sys.modules["my_models"]
    with pytest.raises(UserError, match=r'model\.name is "my_models:GatedDNN" there'):
        xdeepfm.export(load_config(outcomes.config, words))
    assert "my_models" not in sys.modules
    config = load_config(outcomes.config, [NAMED, *words])
    assert config.model.options == {"units": 12}
    xdeepfm.export(config)
    scorer = xdeepfm.Scorer("run", allow=sys.modules["my_models"].GatedDNN)
    assert 0 < scorer.score([{"user": "u1", "item": "i1", "history": None}])[0] < 1


def test_retraining_starts_warm_and_gates_every_task(module, one_rank, tmp_path):
    def day(number, *words):
        rows = outcome_rows(5000, number, first_item=number)
        write_csv(tmp_path / f"{DATES[number]}.csv", rows)
        words = [NAMED, "model.sharing=mmoe", "data.train={date}.csv", "output=out", *words]
        words.append("data.split.whole_groups=false")  # the groups are users, of whom there are 20
        loose = ["retrain.gate.calibration=0.3", "retrain.gate.rmse=0.1", "train.epochs=4"]
        retrain(load_config(CONFIG, [*words, *loose]), DATES[number], one_rank)
        return Registry("out").current()

    first = day(0, *UNGATED)
    second = day(1, *UNGATED)
    assert second.plan.warm and list(second.gate["tasks"]) == list(CONFIG["tasks"])
    infos = [Registry("out").dataset(each.plan.name).task_infos for each in (first, second)]
    assert infos[0]["watch"].mean == infos[1]["watch"].mean
    assert "Task like" in (tmp_path / "out/report.html").read_text()

    # This one hardly learns to predict a skip.
    assert day(2, "tasks.skip.weight=1e-12", "retrain.rebuild_days=1") == second
    assert "for skip, its AUC is" in "; ".join(Registry("out").day(DATES[2]).reasons)
    with pytest.raises(UserError, match=r"never imports code .* retrain.allow"):
        day(3, "model.name=dnn", "retrain.on_change=cold")
