"""The process that scores a sample of requests with a second model, and counts the difference."""

import logging
import os
import socket

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.scoring.server import endpoints
from xdeepfm.pipelines.scoring.server.limits import parse_body
from xdeepfm.pipelines.scoring.server.metrics import DIFFERENCE_BUCKETS
from xdeepfm.pipelines.scoring.server.reloading import CurrentModel
from xdeepfm.pipelines.scoring.server.samples import Sample, SampleQueue
from xdeepfm.pipelines.scoring.server.served_model import ServedModel
from xdeepfm.pipelines.scoring.server.settings import Settings
from xdeepfm.pipelines.scoring.server.statistics import Recorder
from xdeepfm.pipelines.scoring.server.supervisor import STARTED, tell

log = logging.getLogger(__name__)
NICENESS = 19  # so that the workers have the cores whenever they need them


def score(
    settings: Settings,
    queue: SampleQueue,
    recorder: Recorder,
    channel: socket.socket,
    is_restart: bool,
) -> None:
    assert settings.shadow_url is not None
    current = CurrentModel(settings.shadow_url, settings.allow, is_shadow=True)
    os.nice(NICENESS)
    current.start(settings.wait or is_restart, settings.poll_seconds)
    recorder.start(current, is_shadow=True)
    tell(channel, STARTED)
    warned_of = None
    for batch in queue.batches(channel, drains=False):
        for sample in batch:
            if (model := current.model) is None:
                recorder.count("shadow_requests", "dropped")
                continue
            try:
                _compare(model, sample, recorder)
            except (UserError, FloatingPointError) as error:
                recorder.count("shadow_requests", "failed")
                if warned_of != model.version:
                    log.warning("The shadow, %s, cannot score a request. %s", model.version, error)
                warned_of = model.version


def _compare(model: ServedModel, sample: Sample, recorder: Recorder) -> None:
    served = sample.scored
    endpoint = endpoints.score if served.best is None else endpoints.rank
    own = endpoint(model, parse_body(sample.body)).scored
    assert own is not None
    before, after = served.predictions[PROBABILITY], own.predictions[PROBABILITY]
    recorder.observe("shadow_difference", buckets=DIFFERENCE_BUCKETS, values=np.abs(after - before))
    recorder.count("shadow_probability", "served", by=float(before.sum()))
    recorder.count("shadow_probability", "shadow", by=float(after.sum()))
    if served.best is not None and own.best is not None and len(served.best):
        recorder.count("shadow_rankings", "same" if served.best[0] == own.best[0] else "other")
    recorder.count("shadow_requests", "scored")
