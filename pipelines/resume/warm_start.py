"""Whether a config can start from another model's weights."""

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import complete, differences, with_stored_values
from xdeepfm.pipelines.io import storage
from xdeepfm.pipelines.io.storage import Json
from xdeepfm.pipelines.resume.datasets import dataset_settings
from xdeepfm.pipelines.resume.runs import model_settings
from xdeepfm.pipelines.resume.trained import TrainedModel

_FREE_FEATURE_KEYS = ("min_count", "max_size", "vectors")


def named_start(config: Config) -> TrainedModel:
    """The model of `train.start_from`, which is refused unless the config can continue it."""
    url = str(config.train.start_from)
    require(
        storage.absolute(url) != storage.absolute(config.output),
        "train.start_from is the run's own output. Choose another output, or raise train.epochs "
        "to train this model further.",
    )
    earlier = TrainedModel.open(url)
    require(
        earlier.dataset.url != storage.absolute(config.dataset_url),
        "dataset.url is the dataset of train.start_from, which would be replaced. Choose another.",
    )
    if reasons := obstacles(config, earlier):
        raise UserError(
            f"Cannot start from {url}: {'; '.join(reasons[:4])}. Its config.yaml can be this "
            "config's `base`."
        )
    return earlier


def inherited(config: Config, earlier: TrainedModel) -> tuple[Config, list[str]]:
    """The config, with the model's own value for each unset key that a warm start cannot change.

    So versions outlive a change of defaults. It also returns those keys, with their values.
    """
    stored = _stored_shape(earlier)
    result, kept = with_stored_values(config, stored)
    return (config, []) if differences(stored, _shape_of(result)) else (result, kept)


def obstacles(config: Config, earlier: TrainedModel) -> list[str]:
    if model_spec(config.model.name).needs_trees:
        return [f"{config.model.name}'s trees are fitted anew each time"]
    return differences(_stored_shape(earlier), _shape_of(config))


def _stored_shape(earlier: TrainedModel) -> Json:
    return _shape(earlier.dataset.settings, earlier.checkpoint.settings)


def _shape_of(config: Config) -> Json:
    return _shape(dataset_settings(config), model_settings(config))


def _shape(dataset: Json, training: Json) -> Json:
    """What a warm start cannot change."""
    dataset, training = complete(dataset), complete(training)
    return {
        "features": {
            name: _without(feature, *_FREE_FEATURE_KEYS)
            for name, feature in dataset["features"].items()
        },
        # What an aggregate means, since the weights and the frozen scalers are for that.
        "data": {key: dataset["data"][key] for key in ("aggregates", "refresh", "label_delay")},
        "feature_order": dataset["feature_order"],
        "tasks": {
            name: {key: task[key] for key in ("kind", "given")}
            for name, task in dataset.get("tasks", {}).items()
        },
        "task_order": dataset.get("task_order", []),
        "model": _without(training["model"], "embedding_dropout", "dropout"),
        "train": {
            part: {"optimizer": training["train"][part]["optimizer"]}
            for part in ("dense", "deep", "wide")
        },
    }


def _without(tree: Json, *keys: str) -> Json:
    return {
        key: _without(value, *keys) if isinstance(value, dict) else value
        for key, value in tree.items()
        if key not in keys
    }
