"""Finds the features that no task needs, by backward elimination on the validation rows.

Importance only proposes features to drop: two that carry the same information may each look
useless, and many weak ones may matter together. A training without them decides. If it is worse,
the less important half is tried. If it is as good, its own importance proposes the next features.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import RANKING_METRICS, Config, Export, Mlflow
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.manifests import read_record
from xdeepfm.pipelines.artifacts.results import Metrics, as_logged, metric_interval, metric_value
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.evaluation import importance
from xdeepfm.pipelines.evaluation.metrics import Z95
from xdeepfm.pipelines.experiments import feature_subsets as subsets
from xdeepfm.pipelines.features.bags import IDS, VALUE, WEIGHTS, flat
from xdeepfm.pipelines.networks.build import build_network
from xdeepfm.pipelines.preprocess import demo_log
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training.distributed.launch import RankTask, launch
from xdeepfm.pipelines.training.export import export

log = logging.getLogger(__name__)
MAX_TRIALS = 10  # trainings, besides the one with all features
SAMPLE_FACTOR, MAX_SHUFFLES = 8, 4  # rows beside the report's; fewer rows are shuffled more often
# A feature is needed if its importance is this many standard errors above this share of the loss.
NEEDED_ERRORS, NEGLIGIBLE_SHARE = 3.0, 2e-4
NOISE_ERRORS = 1.0  # most columns of pure noise have less evidence than this
# A metric may fall by this much, or by this share of its own interval's width if that is more.
TOLERANCE, INTERVAL_SHARE = 0.0005, 0.025
# Without features that showed no sign of use, a small fall is more likely the training's own noise.
NOISE_LENIENCE = 2
Train = Callable[[Config], object]


class Score(TypedDict):
    value: float
    tolerance: float


class Outcome(TypedDict):
    """What one training showed. It is stored, so that a selection can continue after a kill."""

    scores: dict[str, Score]  # on the validation rows, by a title such as "like AUC"
    evidence: dict[str, float]  # that any task needs the feature, in standard errors


class Selected(NamedTuple):
    dropped: list[str]
    outcome: Outcome


def _launch(config: Config) -> None:
    launch(RankTask("train", config, logs_warnings=False))


def select_features(
    config: Config, get_spark: GetSpark | None = None, train: Train = _launch
) -> str:
    """Returns the config as YAML, without the features that no task needs."""
    folder = storage.join(config.output, owned.SELECTION_NAME)
    owned.SELECTION.take(folder)
    with Lock(folder, "select"):
        if config.data.generate:
            demo_log.write_log(config.output, config.data.generate)
        trials = _Trials(config, folder, get_spark, train)
        first = trials.with_all_features()
        selected = _eliminate(config, first, trials.without)
    result = trials.config_without(selected.dropped)
    _log_result(config, result, first, selected)
    if selected.dropped and StoredDataset.read(config.dataset_url):
        # The new config could not run there without replacing the dataset, and any run on it.
        result.output = f"{config.output.rstrip('/')}-selected"
        result.dataset.url = config.dataset.url and f"{config.dataset_url.rstrip('/')}-selected"
        log.info("The new config's output is %s, since the old one is in use.", result.output)
    return subsets.config_text(result)


def _eliminate(
    config: Config, first: Outcome, without: Callable[[list[str]], Outcome | None]
) -> Selected:
    """Drops features for as long as a training confirms it.

    `without` trains without some features, and returns None if the model cannot be built so.
    Each training is compared with the best scores so far, so that small losses do not add up.
    """
    selected, best = Selected([], first), dict(first["scores"])
    tried: dict[frozenset[str], Outcome | None] = {}
    needed: set[str] = set()
    size = len(config.features)
    while candidates := _candidates(config, selected, needed):
        dropped = subsets.removable(config, [*selected.dropped, *candidates[:size]])
        new, key = [name for name in dropped if name not in selected.dropped], frozenset(dropped)
        is_new_trial = bool(new) and key not in tried
        if is_new_trial:
            if sum(outcome is not None for outcome in tried.values()) == MAX_TRIALS:
                log.info(f"After {MAX_TRIALS} trials, these stay undecided: {_listed(candidates)}.")
                break
            log.info("\nTrying without %s.", _listed(new))
            tried[key] = without(dropped)
        outcome = tried[key] if new else None
        is_noise = all(selected.outcome["evidence"][name] < NOISE_ERRORS for name in new)
        losses = _losses(outcome, best, NOISE_LENIENCE if is_noise else 1) if outcome else ""
        if outcome and is_new_trial:
            log.info("%s", losses or f"Confirmed: {_described(outcome)}.")
        if outcome and not losses:
            selected, size = Selected(dropped, outcome), 2 * size
            for title, score in outcome["scores"].items():
                best[title] = max(best.get(title, score), score, key=lambda own: own["value"])
        elif (size := min(size, len(candidates)) // 2) == 0:
            needed.add(candidates[0])
            size = 1
    return selected


def _candidates(config: Config, selected: Selected, needed: set[str]) -> list[str]:
    """Returns the features that may be dropped, with the least needed first."""
    evidence = dict(selected.outcome["evidence"])
    doubtful = [name for name in evidence if evidence[name] < NEEDED_ERRORS and name not in needed]
    names = subsets.removable(config, [*selected.dropped, *doubtful])[len(selected.dropped) :]
    for name in names * 3:  # a feature follows those that depend on it, even through two others
        for other in subsets.dependencies(config.features[name]):
            evidence[other] = max(evidence[other], math.nextafter(evidence[name], math.inf))
    names.sort(key=evidence.__getitem__)
    # Noise goes first and alone: what the model gains without it would hide a weak feature's loss.
    return [name for name in names if evidence[name] < NOISE_ERRORS] or names


def _losses(outcome: Outcome, best: dict[str, Score], lenience: float) -> str:
    """Returns a sentence on the scores that fell by more than is tolerated, or "" if none did."""
    falls = [
        f"{title} falls from {best[title]['value']:.4f} to {score['value']:.4f}"
        for title, score in outcome["scores"].items()
        if title in best
        and best[title]["value"] - score["value"] > lenience * best[title]["tolerance"]
    ]
    return f"That is worse: the validation {', and '.join(falls)}." if falls else ""


class _Trials:
    """Trains the config without some features, and stores what each training showed.

    All trials use one folder in turn, so that the disk holds no more than two runs.
    """

    def __init__(
        self, config: Config, folder: str, get_spark: GetSpark | None, train: Train
    ) -> None:
        self.config, self.folder, self.get_spark, self.train = config, folder, get_spark, train
        log.info(
            "Starting with all %d features. The trainings are in %s", len(config.features), folder
        )
        self.whole = self._placed(config, "all")
        self.dataset = preprocess(self.whole, get_spark)

    def with_all_features(self) -> Outcome:
        outcome = self._stored([]) or self._measure(self.whole, self.dataset, [])
        log.info("With all features: %s.", _described(outcome))
        return outcome

    def without(self, dropped: list[str]) -> Outcome | None:
        if outcome := self._stored(dropped):
            return outcome
        try:
            config = self._placed(self.config_without(dropped), "trial")
            features = {name: self.dataset.features[name] for name in config.features}
            build_network(config.model, features, self.dataset.fields)
        except UserError as error:  # such as an empty tower, or one field where pairs are needed
            log.info("That leaves no model: %s", error)
            return None
        return self._measure(config, preprocess(config, self.get_spark), dropped)

    def config_without(self, dropped: list[str]) -> Config:
        joined = self.dataset.lookups.joined
        return subsets.without_features(self.config, dropped, joined)

    def _placed(self, config: Config, name: str) -> Config:
        return dataclasses.replace(
            config,
            output=storage.join(self.folder, name),
            overwrite=True,
            dataset=dataclasses.replace(config.dataset, url=None),
            export=Export(),
            mlflow=Mlflow(),
        )

    def _url(self, dropped: list[str]) -> str:
        settings = runs.ConfiguredRun.of(self.whole, self.dataset).settings
        name = storage.fingerprint([settings, self.config.train.epochs, sorted(dropped)])
        return storage.join(self.folder, "trials", f"{name}.json")

    def _stored(self, dropped: list[str]) -> Outcome | None:
        return read_record(url) if storage.exists(url := self._url(dropped)) else None

    def _measure(self, config: Config, dataset: StoredDataset, dropped: list[str]) -> Outcome:
        run = runs.ConfiguredRun.of(config, dataset)
        if not run.finished_metrics():
            self.train(config)
        if not (metrics := run.finished_metrics()):
            raise JobError(f"The training at {config.output} did not finish.")
        scores = _scores(metrics["valid"], config)
        model = Predictor(export(config), allow=[config.model.name], in_place=True)
        outcome = Outcome(scores=scores, evidence=_evidence(model, dataset))
        storage.write_json(self._url(dropped), outcome)
        return outcome


def _scores(valid: Metrics, config: Config) -> dict[str, Score]:
    """Returns each task's AUC or R², its GAUC, and the main task's monitored ranking metric."""
    scores: dict[str, Score] = {}
    for task, metrics in {PROBABILITY: valid, **valid.get("tasks", {})}.items():
        own = as_logged(metrics.get("given", metrics))
        if own.get("auc") is None and own.get("r2") is None:
            name = config.data.label if task == PROBABILITY else task
            raise UserError(
                f"The validation rows cannot show which features {name} needs: its label is "
                "missing or the same in all of them. Change data.split, or give data.valid."
            )
        monitored = [config.train.monitor] if task == PROBABILITY else []
        for key, title in {"auc": "AUC", "r2": "R²", **RANKING_METRICS}.items():
            value = metric_value(own, key)
            if value is not None and key in ("auc", "r2", "gauc", *monitored):
                low, high = metric_interval(own, key) or (0, 0)
                scores[title if task == PROBABILITY else f"{title} of {task}"] = Score(
                    value=value, tolerance=max(TOLERANCE, INTERVAL_SHARE * (high - low))
                )
    return scores


def _evidence(model: Predictor, dataset: StoredDataset) -> dict[str, float]:
    """Returns, for each feature, the strongest evidence of any task that it is needed."""
    size = SAMPLE_FACTOR * importance.sample_size(dataset)
    rows = importance.validation_sample(dataset, size)
    shuffles = min(MAX_SHUFFLES, size // len(rows))
    shufflers = [importance.Shuffler(model, rows, seed) for seed in range(shuffles)]
    evidence = dict.fromkeys(model.config.features, -100.0)
    for task in importance.measure_importance(shufflers).values():
        for name, found in task["features"].items():
            low, high = found["interval"] or (-1, 1)
            error = max((high - low) / (2 * Z95), 1e-12)
            excess = found["value"] - NEGLIGIBLE_SHARE * task["loss"]
            evidence[name] = max(evidence[name], excess / error)

    # A model spreads its reliance over the copies of a column, so each may look needed.
    seen = set()
    for name in sorted(evidence, key=lambda name: -evidence[name]):
        if (content := _content(rows, name)) in seen:
            evidence[name] = min(evidence[name], NEEDED_ERRORS - 1)
        seen.add(content)
    return evidence


def _content(rows: pa.RecordBatch, feature: str) -> int:
    """Returns a hash that two features share if they differ only in the names of their values."""
    names = [f"{part}:{feature}" for part in (IDS, WEIGHTS, VALUE)]
    arrays = [flat(rows[name]) if name in rows.schema.names else np.zeros(0) for name in names]
    arrays[0] = pa.array(arrays[0]).dictionary_encode().indices.to_numpy()
    return hash(tuple(array.tobytes() for array in arrays))


def _log_result(before: Config, after: Config, first: Outcome, selected: Selected) -> None:
    if not selected.dropped:
        log.info("\nAll %d features stay.", len(before.features))
    else:
        count = f"{len(selected.dropped)} of {len(before.features)}"
        log.info("\nDropped %s features: %s.", count, _listed(selected.dropped))
        log.info("With all features: %s.", _described(first))
        log.info("With the rest:     %s.", _described(selected.outcome))
    for key in ("joins", "aggregates"):
        kept = getattr(after.data, key)
        if unused := [name for name in getattr(before.data, key) if name not in kept]:
            log.info("Dropped the %s that no feature reads: %s.", key, _listed(unused))
    evidence = selected.outcome["evidence"]
    doubtful = [name for name in evidence if evidence[name] < NEEDED_ERRORS]
    free = subsets.removable(after, doubtful)
    if held := [name for name in doubtful if name not in free]:
        log.info("Kept because other features or report.slices need them: %s.", _listed(held))


def _described(outcome: Outcome) -> str:
    scores = (f"{title} {score['value']:.4f}" for title, score in outcome["scores"].items())
    return f"validation {', '.join(scores)}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)
