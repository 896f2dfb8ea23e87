"""Decides how long a warm start trains."""

from xdeepfm.configs.schema import Retrain, Train
from xdeepfm.pipelines.preprocess.replay import rows_to_replay


def warm_epochs(settings: Retrain, train: Train, new_rows: float | None) -> int | None:
    """Returns the number of epochs that fit in the period's share of `retrain.warm_steps`.

    An epoch covers the new rows and the older ones that are replayed with them.
    """
    if settings.warm_steps is None:
        return None
    if not new_rows:
        return 1
    steps = settings.warm_steps / settings.periods.per_day
    epochs = steps * train.batch_size // (new_rows + rows_to_replay(settings, new_rows))
    return int(max(1, min(train.epochs, epochs)))


def limit_epochs(train: Train, epochs: int, settings: Retrain) -> None:
    """Sets up a warm start to keep an epoch after the first only if it is clearly better.

    Further epochs mostly overfit the few rows that they repeat. But an effect that the parent never
    found takes several epochs at the full learning rate, and then shows as a clear gain.
    """
    train.epochs = epochs
    if epochs > 1:
        train.patience, train.plateau_factor, train.eval_steps = epochs, 1.0, None
        train.least_gain = max(train.least_gain, settings.warm_gain)
