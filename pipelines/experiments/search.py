"""Searches a sweep's ranges and lists within a budget, and stops poor trials early.

A trial is one point, trained with each seed. Optuna only proposes the points. Its study lives in
memory, and is rebuilt from trials.json and the runs' own folders, so a search needs no database.
"""

import logging
import math
import shlex
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from xdeepfm.configs.checks import require
from xdeepfm.configs.durations import SECOND, duration
from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.manifests import read_record
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.experiments import plots, space, table
from xdeepfm.pipelines.experiments.space import Grid, Point, Range
from xdeepfm.pipelines.experiments.sweep import GridSweep, SavedRun, Sweep
from xdeepfm.pipelines.resume.schedule import Cutoffs, validation_score
from xdeepfm.pipelines.runtime import extras

if TYPE_CHECKING:
    import optuna

log = logging.getLogger(__name__)
DEFAULT_TRIALS = 20
RANDOM_TRIALS = 6  # before the sampler follows the scores
LEAST_FINISHED = 3  # before any trial is stopped early
MOST_FAILURES = 5  # before any trial has given a score
GUIDED_DRAWS, MOST_DRAWS = 5, 500  # for a point that is new. The later draws are random.
Curve = list[tuple[float, float]]  # the epoch and the score of each validation; higher is better


class Proposal(TypedDict):
    """An entry of trials.json."""

    grid: int  # the index of the grid that the point is from
    point: Point


@dataclass(frozen=True)
class Outcome:
    point: Point
    score: float  # the mean over the seeds, or -inf if the trial failed
    curve: Curve  # of the first seed
    stopped_early: bool = False


def plan_sweep(
    source: str, overrides: Sequence[str], trials: int | None = None, time_limit: str | None = None
) -> Sweep:
    """Returns a checked sweep: a search if it has a range or a budget, and otherwise a grid."""
    sweep = Sweep(source, overrides)
    has_range = any(isinstance(each, Range) for grid in sweep.grids for each in grid.values())
    if has_range or trials is not None or time_limit is not None:
        return Search(source, overrides, trials, time_limit)
    return GridSweep(source, overrides)


def median_cutoffs(curves: Sequence[Curve]) -> Cutoffs:
    """Requires of a trial what the median finished one had reached with half as much training.

    The handicap spares a trial that learns slowly, such as one with a low learning rate.
    """
    cutoffs: dict[float, float] = {}
    for epoch in sorted({epoch for curve in curves for epoch, _ in curve}):
        reached = [[score for at, score in curve if at <= epoch] for curve in curves]
        median = statistics.median(max(scores, default=-math.inf) for scores in reached)
        cutoffs.setdefault(median, 2 * epoch)
    pairs = tuple((epoch, least) for least, epoch in cutoffs.items())
    return pairs if len(curves) >= LEAST_FINISHED else ()


class Sampler:
    """Proposes points with Optuna's TPE. Each depends only on the seed and the earlier scores."""

    def __init__(self, grids: list[Grid], seed: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._grids, self._seed, self._told = grids, seed, 0
        self._study = optuna.create_study(direction="maximize")

    def draw(self, attempt: int) -> Proposal:
        from optuna import samplers, trial

        seed = int(storage.fingerprint([self._seed, self._told, attempt])[:8], 16)
        self._study.sampler = (
            samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
            if attempt < GUIDED_DRAWS
            else samplers.RandomSampler(seed)
        )
        proposal = self._suggest(asked := self._study.ask())
        self._study.tell(asked, state=trial.TrialState.FAIL)  # `tell` adds it as it was rounded
        return proposal

    def fix_next(self, proposal: Proposal) -> None:
        """Makes the next draw take these values. It chooses any that are left out."""
        index, grid = proposal["grid"], self._grids[proposal["grid"]]
        values = {
            f"{index}:{key}": float(text) if isinstance(grid[key], Range) else text
            for key, text in proposal["point"].items()
        }
        self._study.enqueue_trial({"grid": index, **values})

    def tell(self, proposal: Proposal, score: float) -> None:
        self.fix_next(proposal)
        self._suggest(asked := self._study.ask())
        self._study.tell(asked, score)
        self._told += 1

    def _suggest(self, trial: "optuna.Trial") -> Proposal:
        index, point = trial.suggest_categorical("grid", range(len(self._grids))), {}
        for key, values in self._grids[index].items():
            name = f"{index}:{key}"
            if isinstance(values, list):
                point[key] = trial.suggest_categorical(name, values)
            elif values.is_whole:
                low, high = int(values.low), int(values.high)
                point[key] = str(trial.suggest_int(name, low, high, log=values.is_log))
            else:
                value = trial.suggest_float(name, values.low, values.high, log=values.is_log)
                point[key] = values.text(value)
        return {"grid": index, "point": point}


class Search(Sweep):
    def __init__(
        self, source: str, overrides: Sequence[str], trials: int | None, time_limit: str | None
    ) -> None:
        super().__init__(source, overrides)
        require(
            trials is None or 1 <= trials <= space.MAX_RUNS,
            f"--trials must be from 1 to {space.MAX_RUNS:,}, not {trials}.",
        )
        self.seconds = math.inf if time_limit is None else duration(time_limit, "--time") / SECOND
        self.most_trials = trials or (space.MAX_RUNS if time_limit else DEFAULT_TRIALS)
        self.outcomes: list[Outcome] = []

        self.seeds: list[list[Point]] = []  # by grid
        for index, grid in enumerate(self.grids):
            self.grids[index] = space.with_key_types(grid, self.config_at(space.first_point(grid)))
            seeds = self.grids[index].pop("seed", None)
            self.seeds.append(space.grid_points([{"seed": seeds} if seeds else {}]))
            for key in grid:
                settings = [run.settings() for run in self._runs_along(grid, key).values()]
                require(
                    len(settings) == 1 or any(each != settings[0] for each in settings),
                    f"{key} does not change what is trained, so a search cannot choose it.",
                )
        require(any(self.grids), "Only the seed varies, so leave out --trials and --time.")
        require(
            not any("train.monitor" in grid for grid in self.grids),
            "A search compares its trials by train.monitor, so that cannot be varied.",
        )
        extras.require("search", "A sweep with a range or a budget", ["optuna"])

    def _runs_along(self, grid: Grid, key: str) -> dict[str, SavedRun]:
        """Returns a checked run for each listed value of a key, or for each end of its range."""
        first, texts = space.first_point(grid), space.listed_values(grid[key])
        return {text: SavedRun.of(self.config_at(first | {key: text}), {}) for text in texts}

    def _train_all(self) -> None:
        deadline, url = (
            time.monotonic() + self.seconds,
            storage.join(self.base.output, "trials.json"),
        )
        remedy = "Delete it, and run the sweep again, which keeps what it has trained."
        searches = read_record(url, remedy)["searches"] if storage.exists(url) else {}
        first = self.config_at(space.first_point(self.grids[0]) | self.seeds[0][0])
        name = storage.fingerprint([repr(self.grids), SavedRun.of(first, {}).settings()])
        proposals: list[Proposal] = searches.setdefault(name, [])
        sampler = Sampler(self.grids, first.seed)

        for number in range(self.most_trials):
            if number == len(proposals):
                if number and time.monotonic() >= deadline:
                    log.info("The time is up. Run the same command for more trials.")
                    break
                if not (proposal := self._new_proposal(sampler, proposals)):
                    log.info("No untried setting is left.")
                    break
                proposals.append(proposal)
                storage.write_json(url, {"searches": searches})
            self.outcomes.append(self._run_trial(proposals[number]))
            sampler.tell(proposals[number], self.outcomes[-1].score)
            if number + 1 >= MOST_FAILURES and not self._scored():
                break
        if not self._scored():
            raise JobError("No trial gave a score. The warnings above say why.")

    def _scored(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.curve]

    def _new_proposal(self, sampler: Sampler, earlier: list[Proposal]) -> Proposal | None:
        """Skips the points that were tried, and those whose values contradict each other."""
        if not earlier:
            sampler.fix_next({"grid": 0, "point": self._own_values(self.grids[0])})
        for attempt in range(MOST_DRAWS):
            proposal = sampler.draw(attempt)
            if all(proposal["point"] != other["point"] for other in earlier):
                try:
                    self.config_at(proposal["point"])
                    return proposal
                except UserError as error:
                    log.info("Skipping %s: %s", _describe(proposal["point"]), error)
        return None

    def _own_values(self, grid: Grid) -> Point:
        """Returns the values that the config has without the sweep, where the grid allows them."""
        try:
            own = SavedRun.of(self.config_at({}), {})
        except UserError:  # The config is complete only with the varied keys.
            return {}
        point = {}
        for key, values in grid.items():
            wanted = own.value_text(key)
            if isinstance(values, list):
                runs = self._runs_along(grid, key)  # The same value has many spellings.
                wanted = next((text for text in runs if runs[text].value_text(key) == wanted), "")
            if wanted in values:
                point[key] = wanted
        return point

    def _run_trial(self, proposal: Proposal) -> Outcome:
        point, monitor = proposal["point"], self.base.train.monitor
        total = f" of {self.most_trials}" if self.most_trials < space.MAX_RUNS else ""
        title = f"Trial {len(self.outcomes) + 1}"
        log.info("%s%s: %s", title, total, _describe(point))
        cutoffs = median_cutoffs([each.curve for each in self._scored() if not each.stopped_early])
        curves: list[Curve] = []
        scores: list[float] = []
        for seed in self.seeds[proposal["grid"]]:
            run = self._add_run(point | seed)
            # Once a trial has worked, an error in the config is due to the values of this one.
            if not self._train(run, () if curves else cutoffs, tolerant=bool(self._scored())):
                return Outcome(point, -math.inf, [])
            folder = RunFolder(run.config.output)
            training, metrics = folder.read_training(), folder.read_metrics()
            assert training is not None and metrics is not None
            curve = {each["epoch"]: validation_score(each, monitor) for each in training["history"]}
            curves.append(list(curve.items()))
            scores.append(curve[metrics["best_epoch"]])
            if stopped := SavedRun.of(run.config, run.point).stopped_early():
                break
        outcome = Outcome(point, statistics.mean(scores), curves[0], stopped)
        log.info(
            f"{title}{f' was stopped at epoch {max(curve):.3g}' if stopped else ''}: valid "
            f"{self._metric(outcome.score)} {abs(outcome.score):.4f}. The best so far is "
            f"{abs(_best([*self._scored(), outcome]).score):.4f}."
        )
        return outcome

    def _metric(self, score: float) -> str:
        """Returns the title of a score's metric. Only a logloss is negated."""
        return "logloss" if score < 0 else plots.TITLES[self.base.train.monitor]

    def _report(self, rows: Sequence[table.SummaryRow]) -> None:
        scored = self._scored()
        best, url = _best(scored), self.base.output
        marks = [
            plots.TrialMark(number, each.point, abs(each.score), each.stopped_early, each is best)
            for number, each in enumerate(self.outcomes, 1)
            if each.curve
        ]
        plots.plot_search(url, marks, self.grids, self._metric(best.score))
        log.info(
            f"Of {len(self.outcomes)} trials, {sum(each.stopped_early for each in scored)} were "
            f"stopped early and {len(self.outcomes) - len(scored)} failed. The best is trial "
            f"{self.outcomes.index(best) + 1}: {_describe(best.point)}"
        )


def _best(outcomes: Sequence[Outcome]) -> Outcome:
    return max(outcomes, key=lambda each: (not each.stopped_early, each.score))


def _describe(point: Point) -> str:
    return shlex.join(space.as_overrides(point))
