"""Whether a config can start from another model's weights."""

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config
from xdeepfm.configs.schema.model import FIELD_LISTS
from xdeepfm.configs.stored import complete, differences, with_stored_values
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.resume.datasets import dataset_settings
from xdeepfm.pipelines.resume.runs import model_settings
from xdeepfm.pipelines.resume.trained import TrainedModel
from xdeepfm.pipelines.storage import Json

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
    stored, _ = _shapes(earlier, config)
    result, kept = with_stored_values(config, stored)
    return (config, []) if differences(*_shapes(earlier, result)) else (result, kept)


def obstacles(config: Config, earlier: TrainedModel) -> list[str]:
    if model_spec(config.model.name).needs_trees:
        return [f"{config.model.name}'s trees are fitted anew each time"]
    if not config.features.keys() & earlier.dataset.fields.keys():
        return ["it has none of these features"]
    return differences(*_shapes(earlier, config))


def _shapes(earlier: TrainedModel, config: Config) -> tuple[Json, Json]:
    """What a warm start cannot change: as the model has it, and as the config does.

    Features and aggregates may come and go. One that stays must mean what it did, since the weights
    and the frozen scalers are for that.
    """
    old, new = complete(earlier.dataset.settings), complete(dataset_settings(config))
    features = [name for name in old["features"] if name in new["features"]]
    aggregates = [name for name in old["data"]["aggregates"] if name in new["data"]["aggregates"]]

    def shape(dataset: Json, training: Json) -> Json:
        data = dataset["data"]
        return {
            "features": {
                name: _without(dataset["features"][name], *_FREE_FEATURE_KEYS) for name in features
            },
            "data": {
                "aggregates": {name: data["aggregates"][name] for name in aggregates},
                **{key: data[key] for key in ("refresh", "label_delay") if aggregates},
            },
            "tasks": {
                name: {key: task[key] for key in ("kind", "given")}
                for name, task in dataset.get("tasks", {}).items()
            },
            "task_order": dataset.get("task_order", []),
            "model": _without(training["model"], "embedding_dropout", "dropout", *FIELD_LISTS),
            "train": {
                part: {"optimizer": training["train"][part]["optimizer"]}
                for part in ("dense", "deep", "wide")
            },
        }

    stored, wanted = complete(earlier.checkpoint.settings), complete(model_settings(config))
    return shape(old, stored), shape(new, wanted)


def _without(tree: Json, *keys: str) -> Json:
    return {
        key: _without(value, *keys) if isinstance(value, dict) else value
        for key, value in tree.items()
        if key not in keys
    }
