"""The model that answers requests, and how it follows promotions, rollbacks and new lookups."""

import logging
import posixpath
import threading
import time

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle, registry_of
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.scoring import preflight
from xdeepfm.pipelines.scoring.predictor import Allowed, OpenBundle
from xdeepfm.pipelines.scoring.scorer import Scorer, SizeLimits
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
# A version that did not load is tried again after the first, and then ever more rarely.
FIRST_RETRY_SECONDS, RETRY_SECONDS = 1.0, 30.0


def version_of(bundle: Bundle) -> str:
    """A promoted version's name, or else a fingerprint of the export."""
    if registry_of(bundle.url):
        return posixpath.basename(bundle.run_url)
    return storage.fingerprint(bundle.identity)[:12]


class ServedModel(Scorer):
    """It has scored its trial rows, and no request waits for it to open anything."""

    _limits = SizeLimits(values=5_000_000, repeated_bytes=32_000_000)

    def __init__(self, url: str, allow: Allowed) -> None:
        super().__init__(url, allow=allow)
        self.version = version_of(self._model.bundle)
        for fault in preflight.opened_faults(self._model):  # it was forced, or it is all there is
            log.warning("Version %s is served, though %s.", self.version, fault)

    @property
    def opened(self) -> OpenBundle:
        return self._model

    def counts(self) -> dict[str, Counts]:
        return self._watch.totals()

    def _follow_lookups(self) -> None:
        """`CurrentModel` does, in its own thread."""


def _opened(url: str, allow: Allowed) -> ServedModel:
    try:
        return ServedModel(url, allow)
    except (ValueError, KeyError, TypeError, IndexError, OSError) as error:
        raise DamagedError(f"The model at {url} is damaged: {error!r}.") from None


class CurrentModel:
    """A request reads `model` once, so one model answers all of it."""

    def __init__(self, url: str, allow: Allowed) -> None:
        self.url, self._allow = url, allow
        self.model: ServedModel | None = None
        self.problem: str | None = None  # why the last look did not end with the current model
        self._failed: object = None  # the bundle that did not load
        self._wait = self._next_try = 0.0

    def load(self) -> None:
        """Takes up the current model, if it is another one."""
        bundle, served = find_bundle(self.url), self.model
        wanted = bundle.url, bundle.identity
        if not served or wanted != (served.opened.bundle.url, served.opened.bundle.identity):
            if wanted == self._failed and time.monotonic() < self._next_try:
                return
            longer = min(2 * self._wait, RETRY_SECONDS)
            self._wait = longer if wanted == self._failed else FIRST_RETRY_SECONDS
            self._failed, self._next_try = wanted, time.monotonic() + self._wait
            self.model = _opened(bundle.url, self._allow)
            log.info("Serving version %s.", self.model.version)
        self.problem = self._failed = None

    def look(self) -> None:
        """As `load`, but whatever fails, the model that answers now goes on answering."""
        try:
            if self.model:
                self.model.opened.lookups.follow()
            self.load()
        except Exception as error:  # a damaged file fails in many ways
            problem = str(error) if isinstance(error, UserError) else repr(error)
            if problem != self.problem:
                kept = f"Version {self.model.version} stays" if self.model else "Still waiting"
                log.warning("%s, since the current model did not load. %s", kept, problem)
            self.problem = problem

    def follow(self, seconds: float, stopped: threading.Event) -> None:
        while not stopped.wait(seconds):
            self.look()
