"""A search, with a formula in place of the ranks' training."""

import json
import math

import pytest
from support import read_csv

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.experiments import plots, search, space, sweep
from xdeepfm.pipelines.experiments.space import Range
from xdeepfm.pipelines.resume.schedule import Schedule

RATE = "train.deep.lr=log:0.001..10"


def planned(*words, trials=None, time_limit=None):
    return search.plan_sweep("adult", words, trials, time_limit)


def test_a_range_is_whole_if_its_key_is():
    words = ["model.dim=4..32", "train.ranking_loss=0", "model.dnn.dropout=0..0.5", "seed=0,1"]
    plan = planned(*words, "sweep={train.deep.lr: log:1e-3..1, model.cin.layers: 8..64}")
    assert plan.grids == [
        {
            "train.deep.lr": Range(0.001, 1, is_log=True),
            "model.cin.layers": Range(8, 64, is_whole=True),
            "model.dim": Range(4, 32, is_whole=True),
            "model.dnn.dropout": Range(0, 0.5),
        }
    ]
    assert plan.most_trials == 20 and plan.seeds == [[{"seed": "0"}, {"seed": "1"}]]
    assert isinstance(planned("model.dim=4,8"), sweep.GridSweep)
    assert space.split_overrides(["data.train=../a..b", "c='1..2'"])[1] == {}


def test_values_are_rounded_within_their_range():
    assert Range(1e-6, 1, is_log=True).text(0.000123456) == "0.000123"
    assert Range(0.999, 0.9999).text(0.99954321) == "0.999543"
    assert Range(0.12345, 1).text(0.12346) == "0.12345"


@pytest.mark.parametrize(
    ("word", "budget", "message"),
    [
        ("model.dim=8..4", {}, "lower one first"),
        ("train.deep.lr=1..1e999", {}, "two finite numbers"),
        ("train.deep.l2=log:0..1", {}, "must start above 0"),
        ("model.dim=4..8.5", {}, "takes a whole number"),
        ("model.dnn.dropout=0..2", {}, "must be below 1"),
        ("model.dim=2,4..8", {}, "not both"),
        ("data.train=1..2", {}, "is not a number"),
        ("seed=0..9", {}, "List the seeds"),
        ("seed=0,1", {"trials": 2}, "Only the seed varies"),
        ("train.nproc=1..4", {}, "does not change what is trained"),
        ("train.monitor=auc,logloss", {"trials": 2}, "cannot be varied"),
        (RATE, {"trials": 0}, "--trials must be from 1"),
        (RATE, {"time_limit": "soon"}, "--time cannot be 'soon'"),
    ],
)
def test_a_senseless_search_is_refused(word, budget, message):
    with pytest.raises(UserError, match=message):
        planned(word, **budget)


def test_a_trial_must_reach_the_median_in_twice_the_epochs():
    curves = [[(1, 0.6), (2, 0.7)], [(1, 0.5), (2, 0.8), (3, 0.75)], [(1, 0.7), (2, 0.6), (3, 0.9)]]
    assert search.median_cutoffs(curves) == ((2, 0.6), (4, 0.7), (6, 0.8))
    assert search.median_cutoffs(curves[:2]) == ()


def test_the_sampler_closes_in_on_the_best_values():
    grid = {"x": Range(1e-4, 1e4, is_log=True), "kind": ["a", "b"]}
    sampler, errors = search.Sampler([grid], seed=0), []
    for _ in range(40):
        point = (proposal := sampler.draw(0))["point"]
        errors.append(abs(math.log10(float(point["x"])) - 2) + (point["kind"] == "a"))
        sampler.tell(proposal, -errors[-1])
    assert sorted(errors[20:])[10] < 1.2  # The median of random draws is 2.5.


class Formula:
    """Stands in for training. Validation peaks at a rate of 1, where the test score is lowest."""

    def __init__(self):
        self.trained, self.killed_at, self.diverges_above = [], None, math.inf

    def train(self, run, cutoffs=(), tolerant=False):
        folder, train = RunFolder(run.config.output), run.config.train
        if folder.read_metrics():
            return True
        if len(self.trained) == self.killed_at:
            raise KeyboardInterrupt
        self.trained.append(run.point)
        owned.RUN.take(folder.url)
        if train.deep.lr > self.diverges_above:
            return False
        schedule, progress = Schedule(Train(batch_size=1), 1, cutoffs=cutoffs), Progress()
        while not schedule.is_finished(progress):
            progress.step += 1
            auc = 0.9 - abs(math.log10(train.deep.lr)) / 20 - 0.01 / progress.step
            schedule.record_validation(progress, {"auc": auc, "logloss": 1 - auc})
        splits = {"valid": {"auc": auc, "logloss": 1}, "test": {"auc": 1 - auc, "logloss": 1}}
        folder.write_metrics(splits | {"best_step": progress.step, "best_epoch": progress.step}, "")
        folder.write_training({"history": progress.history}, "")
        return True


@pytest.fixture
def formula(monkeypatch):
    formula = Formula()
    monkeypatch.setattr(sweep.Sweep, "_train", formula.train)
    monkeypatch.setattr(sweep.SavedRun, "metrics", lambda run: RunFolder(run.folder).read_metrics())
    for name in ("plot_settings", "plot_search"):
        monkeypatch.setattr(plots, name, lambda *_: None)
    return formula


def run_search(output, *words, **budget):
    """Returns the search, and the config that it exported."""
    plan, exported = planned(f"output={output}", f"data.train={__file__}", *words, **budget), []
    plan.run(exported.append)
    return plan, exported[0]


def test_poor_trials_stop_and_the_best_on_validation_is_exported(formula, tmp_path):
    plan, exported = run_search(tmp_path, RATE, "seed=0,1", trials=8)
    rows = read_csv(tmp_path / "results.csv")
    rates = [float(row["train.deep.lr"]) for row in rows]
    assert len(set(rates)) == 8
    assert exported.train.deep.lr == rates[0] == min(rates, key=lambda rate: abs(math.log(rate)))
    assert {(row["stopped_early"], row["runs"]) for row in rows} == {("False", "2"), ("True", "1")}
    assert float(formula.trained[0]["train.deep.lr"]) == plan.config_at({}).train.deep.lr


def test_a_killed_search_ends_as_an_unbroken_one_does(formula, tmp_path):
    run_search(tmp_path, RATE, trials=9)
    unbroken, formula.trained, formula.killed_at = formula.trained, [], 7
    with pytest.raises(KeyboardInterrupt):
        run_search("memory://killed-search", RATE, trials=8)
    formula.killed_at = None
    run_search("memory://killed-search", RATE, trials=9)
    assert formula.trained == unbroken
    run_search(tmp_path / "other", RATE, "seed=1", trials=2)
    assert formula.trained[-1] != unbroken[1]


def test_a_search_ends_when_its_time_or_its_grid_is_used_up(formula, tmp_path):
    assert len(run_search(tmp_path / "time", RATE, time_limit="0")[0].outcomes) == 1
    plan, _ = run_search(tmp_path, "sweep=[{train.deep.lr: [1, 2]}, {model.dim: [4]}]", trials=9)
    assert sorted(json.dumps(outcome.point) for outcome in plan.outcomes) == [
        '{"model.dim": "4"}',
        '{"train.deep.lr": "1"}',
        '{"train.deep.lr": "2"}',
    ]


def test_failed_trials_end_a_search_only_if_none_works(formula, tmp_path):
    formula.diverges_above = 1.5
    assert run_search(tmp_path, "train.deep.lr=1,2", trials=2)[1].train.deep.lr == 1
    formula.trained = []
    with pytest.raises(JobError, match="No trial gave a score"):
        run_search(tmp_path / "hopeless", "train.deep.lr=2..9")
    assert len(formula.trained) == search.MOST_FAILURES
