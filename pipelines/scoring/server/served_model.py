"""The model that answers requests, with its limits and what it keeps for the metrics."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.schema import Data
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, Histogram, version_of
from xdeepfm.pipelines.evaluation.drift import RecentValues
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.scoring import monitor, preflight
from xdeepfm.pipelines.scoring.predictor import AllowedClasses, BasePredictor
from xdeepfm.pipelines.scoring.request_encoder import SizeLimits
from xdeepfm.pipelines.scoring.scorer import Scored, Scorer
from xdeepfm.pipelines.storage import MANIFEST

log = logging.getLogger(__name__)
SCORES = ""  # stands for the probabilities among the features' names


@dataclass(frozen=True)
class ModelDescription:
    """What the request log needs to know of the model that answered a request."""

    version: str
    data: Data
    columns: Mapping[str, str]  # that it reads
    numbers: set[str]  # those that it reads only as numbers
    fills_time: bool  # whether `data.time` may be filled in without changing a score


@dataclass
class ModelState:
    """What the metrics say of a model in one process."""

    version: str
    time: float
    lookups: dict[str, tuple[float, float]]  # the time up to which each is complete, and its period
    lookup_failures: int
    counts: dict[str, Counts]
    unknown_rates: dict[str, float]  # in training
    reference: Mapping[str, Histogram]
    recent: dict[str, np.ndarray]


class ServedModel(Scorer):
    """A Scorer with size limits that has scored its trial rows, so no request waits for a file."""

    _limits = SizeLimits(
        values=5_000_000,
        repeated_bytes=32_000_000,
        explained_values=50_000_000,
        columns=5_000,
        items=100_000,
        characters=2**20,  # as in a line of a file
    )
    _null = "null"

    def __init__(self, url: str, allow: AllowedClasses) -> None:
        super().__init__(url, allow=allow)
        model, data = self._model, self._requests.data
        self.version = version_of(model.bundle)
        self.description = ModelDescription(
            self.version,
            data,
            model.inputs.columns.required,
            model.encoder.number_columns(),
            fills_time=bool(data.time) and data.time not in model.encoder.columns(),
        )
        self._time = _time_of(model.bundle, self.version)
        stored = model.bundle.distributions
        reference = {SCORES: stored["probability"], **stored["features"]} if stored else {}
        self._recent, self._scores = RecentValues(reference), list[np.ndarray]()
        self._monitor.recent = self._recent if stored else None
        # A model with faults was published by force, or is the only one, so it is served anyway.
        for fault in preflight.predictor_faults(model):
            log.warning("Version %s is served, though %s.", self.version, fault)

    @property
    def predictor(self) -> BasePredictor:
        return self._model

    def score_request(self, rows: object) -> Scored:
        return self._watched(self._predict(rows))

    def rank_request(
        self, context: object, rows: object, top_k: int | None, blend: object
    ) -> Scored:
        return self._watched(self._rank(context, rows, top_k, blend))

    def state(self) -> ModelState:
        lookups, fields = self._model.lookups, self._model.bundle.fields
        with monitor.LOCK:
            self._count_scores()
            counts, recent = self._monitor.totals(), self._recent.counts()
        return ModelState(
            self.version,
            self._time,
            {
                name: (until / SECOND, period / SECOND)
                for name, until, period in lookups.freshness()
            },
            lookups.reload_failures,
            counts,
            {name: info.unknown_rate["train"] for name, info in fields.items()},
            self._recent.reference,
            recent,
        )

    def _watched(self, scored: Scored) -> Scored:
        """Counts only the candidates that are returned, since training saw only those shown."""
        if not all(np.isfinite(values).all() for values in scored.predictions.values()):
            raise FloatingPointError(f"Version {self.version} gave a score that is not a number.")
        probabilities = scored.predictions[PROBABILITY]
        with monitor.LOCK:
            self._scores.append(
                probabilities if scored.best is None else probabilities[scored.best]
            )
            if len(self._scores) >= monitor.MONITORED_ROWS:
                self._count_scores()
        return scored

    def _count_scores(self) -> None:
        if self._scores and self._recent.reference:
            self._recent.add([SCORES], np.concatenate(self._scores, dtype=np.float32)[None])
        self._scores = []

    def _refresh_lookups(self) -> None:
        """Does nothing, since `CurrentModel` refreshes the lookups in its own thread."""


def _time_of(bundle: Bundle, version: str) -> float:
    """Returns when a version's period began, or else when the bundle was written."""
    with contextlib.suppress(ValueError):
        return start_of(version.rpartition("-")[0]) / SECOND
    return storage.modified(storage.join(bundle.url, MANIFEST)).timestamp()
