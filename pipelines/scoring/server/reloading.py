"""Follows the current model through a promotion, a rollback or a refresh."""

import gc
import logging
import threading
import time
import weakref

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.lookups.online import REMOTE_POLL_SECONDS
from xdeepfm.pipelines.scoring.predictor import AllowedClasses, BasePredictor
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
# The wait before a bundle that failed to load is tried again doubles from the first to the second.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 30.0
LOCAL_POLL_SECONDS = 1


class CurrentModel:
    """Keeps `model` on the current bundle at a URL.

    A request reads `model` once, so a single version answers all of it.
    """

    def __init__(self, url: str, allow: AllowedClasses, is_shadow: bool = False) -> None:
        self.url, self._allow, self._is_shadow = url, allow, is_shadow
        self.model: ServedModel | None = None
        self.has_loaded = threading.Event()
        self.problem: str | None = None  # why the last attempt did not load the current bundle
        self._failed_bundle: object = None
        self._retry_seconds = self._retry_at = 0.0

    @property
    def is_failing(self) -> bool:
        return bool(self.problem or (self.model and self.model.predictor.lookups.reload_error))

    def start(self, may_wait: bool, poll_seconds: float | None) -> None:
        """Loads the model, and follows it from then on. Unless it may wait, a failure is raised."""
        if may_wait:
            self.try_reload()
        else:
            self.load()
        usual = LOCAL_POLL_SECONDS if storage.local_path(self.url) else REMOTE_POLL_SECONDS
        threading.Thread(target=self._poll, args=[poll_seconds or usual], daemon=True).start()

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
            role = "The shadow is" if self._is_shadow else "Serving"
            log.info("%s version %s.", role, self.model.version)
            self.has_loaded.set()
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
                subject = "the shadow" if self._is_shadow else "the current model"
                log.warning("%s, since %s did not load. %s", state, subject, problem)
            self.problem = problem

    def _poll(self, seconds: float) -> None:
        seen = weakref.WeakSet[BasePredictor]()
        while True:
            seen.update([self.model.predictor] if self.model else [])
            if len(seen) > 1:  # a replaced model's tables stay until its cycles are collected
                gc.collect()
            time.sleep(seconds)
            self.try_reload()
