"""The model that answers requests, and its reloading after a promotion, a rollback or a refresh."""

import logging
import posixpath
import threading
import time

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle, registry_of
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.scoring.predictor import AllowedClasses, BasePredictor
from xdeepfm.pipelines.scoring.scorer import Scorer, SizeLimits
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
# The wait before a bundle that failed to load is tried again doubles from the first to the second.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 30.0


def version_of(bundle: Bundle) -> str:
    """Returns a promoted version's name, or else a fingerprint of the export."""
    if registry_of(bundle.url):
        return posixpath.basename(bundle.run_url)
    return storage.fingerprint(bundle.identity)[:12]


class ServedModel(Scorer):
    """A Scorer with size limits that has scored its trial rows, so no request waits for a file."""

    _limits = SizeLimits(values=5_000_000, repeated_bytes=32_000_000, explained_values=50_000_000)
    _null = "null"

    def __init__(self, url: str, allow: AllowedClasses) -> None:
        super().__init__(url, allow=allow)
        self.version = version_of(self._model.bundle)
        # A model with faults was published by force, or is the only one, so it is served anyway.
        for fault in preflight.predictor_faults(self._model):
            log.warning("Version %s is served, though %s.", self.version, fault)

    @property
    def predictor(self) -> BasePredictor:
        return self._model

    def feature_counts(self) -> dict[str, Counts]:
        return self._monitor.totals()

    def _refresh_lookups(self) -> None:
        """Does nothing, since `CurrentModel` refreshes the lookups in its own thread."""


class CurrentModel:
    """Keeps `model` on the current bundle at a URL.

    A request reads `model` once, so a single version answers all of it.
    """

    def __init__(self, url: str, allow: AllowedClasses) -> None:
        self.url, self._allow = url, allow
        self.model: ServedModel | None = None
        self.problem: str | None = None  # why the last attempt did not load the current bundle
        self._failed_bundle: object = None
        self._retry_seconds = self._retry_at = 0.0

    def load(self) -> None:
        """Switches to the current bundle, unless that is being served already."""
        bundle = find_bundle(self.url)
        key = bundle.url, bundle.identity
        served = self.model.predictor.bundle if self.model else None
        if served is None or key != (served.url, served.identity):
            if key != self._failed_bundle:
                self._retry_seconds = FIRST_RETRY_SECONDS
            elif time.monotonic() < self._retry_at:
                return
            else:
                self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            # The bundle counts as failed until it has loaded.
            self._failed_bundle, self._retry_at = key, time.monotonic() + self._retry_seconds
            try:
                self.model = ServedModel(bundle.url, self._allow)
            except (ValueError, KeyError, TypeError, IndexError, OSError) as error:
                raise DamagedError(f"The model at {bundle.url} is damaged: {error!r}.") from None
            log.info("Serving version %s.", self.model.version)
        self.problem = self._failed_bundle = None

    def try_reload(self) -> None:
        """Loads new lookups and a new bundle. After any failure, the old ones go on serving."""
        try:
            if self.model:
                self.model.predictor.lookups.reload_if_changed()
            self.load()
        except Exception as error:  # a damaged file fails in many ways
            problem = str(error) if isinstance(error, UserError) else repr(error)
            if problem != self.problem:
                state = f"Version {self.model.version} stays" if self.model else "Still waiting"
                log.warning("%s, since the current model did not load. %s", state, problem)
            self.problem = problem

    def poll(self, seconds: float, stopped: threading.Event) -> None:
        while not stopped.wait(seconds):
            self.try_reload()
