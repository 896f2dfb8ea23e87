"""Opens a trained model, and decides whether a config can start from that model's weights."""

from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Config
from xdeepfm.configs.schema.model import FIELD_LISTS
from xdeepfm.configs.stored import differences, with_stored_defaults, with_stored_values
from xdeepfm.configs.syntax import Tree
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Parent, Registry
from xdeepfm.pipelines.resume.datasets import REASONS_SHOWN, dataset_settings
from xdeepfm.pipelines.resume.runs import model_settings

# A warm start may change these keys.
_CHANGEABLE_FEATURE_KEYS = ("min_count", "max_size", "vectors", "dim")
_CHANGEABLE_MODEL_KEYS = ("embedding_dropout", "dropout", *FIELD_LISTS)


@dataclass
class TrainedModel:
    """A model's checkpoint, with the dataset whose vocabularies give meaning to its ids."""

    dataset: StoredDataset
    checkpoint: Checkpoint

    @classmethod
    def of_version(cls, registry: Registry, name: str) -> "TrainedModel":
        return cls(registry.dataset(name), registry.checkpoint(registry.existing_version(name)))

    @classmethod
    def open(cls, url: str) -> "TrainedModel":
        """Opens a registry's current version, or the model in a run's folder."""
        if current := Registry(url).current_name():
            return cls.of_version(Registry(url), current)
        checkpoint = _exported_or_best_checkpoint(url)
        saved_url = (RunFolder(url).read_config() or {}).get("dataset", {}).get("url")
        for place in filter(None, [storage.join(url, "dataset"), saved_url]):
            dataset = StoredDataset.read(place)
            if dataset and dataset.fingerprint == checkpoint.settings["dataset"]:
                return cls(dataset, checkpoint)
        raise UserError(
            f"The dataset that {url} was trained on is gone or has been built again, and the "
            f"model's vocabularies with it. It was at {saved_url or storage.join(url, 'dataset')}"
        )

    def as_parent(self) -> Parent:
        rows = self.checkpoint.progress.earlier_rows + self.dataset.fresh_rows
        return Parent(self.checkpoint, rows, self.dataset)


def open_start_model(config: Config) -> TrainedModel:
    """Opens `train.start_from`, and raises UserError unless the config can start from it."""
    url = str(config.train.start_from)
    if storage.absolute(url) == storage.absolute(config.output):
        raise UserError(
            "train.start_from is the run's own output. Choose another output, or raise "
            "train.epochs to train this model further."
        )
    earlier = TrainedModel.open(url)
    if earlier.dataset.url == storage.absolute(config.dataset_url):
        raise UserError(
            "dataset.url is the dataset of train.start_from, which would be replaced. Choose "
            "another."
        )
    if reasons := obstacles(config, earlier):
        raise UserError(
            f"Cannot start from {url}: {'; '.join(reasons[:REASONS_SHOWN])}. Its config.yaml can "
            "be this config's `base`."
        )
    return earlier


def obstacles(config: Config, earlier: TrainedModel) -> list[str]:
    """Returns the reasons why a config cannot start from an earlier model's weights."""
    if model_spec(config.model.name).needs_trees:
        return [f"{config.model.name}'s trees are fitted anew each time"]
    if not config.features.keys() & earlier.dataset.fields.keys():
        return ["it has none of these features"]
    return differences(*_fixed_settings(earlier, config))


def with_inherited_values(config: Config, earlier: TrainedModel) -> tuple[Config, list[str]]:
    """Gives each unset key that a warm start cannot change the value that the earlier model has.

    This lets retraining stay warm after a release has changed a default. Returns the new config
    and the inherited `key=value` pairs, or the config unchanged if the two would still differ.
    """
    stored, _ = _fixed_settings(earlier, config)
    result, inherited = with_stored_values(config, stored)
    return (config, []) if differences(*_fixed_settings(earlier, result)) else (result, inherited)


def _fixed_settings(earlier: TrainedModel, config: Config) -> tuple[Tree, Tree]:
    """Returns the settings that a warm start cannot change: the earlier model's and the config's.

    Features and aggregates may be added or removed. One that stays must keep its definition, since
    the weights and the frozen scalers were fitted to it.
    """
    old = with_stored_defaults({**earlier.dataset.settings, **earlier.checkpoint.settings})
    new = with_stored_defaults({**dataset_settings(config), **model_settings(config)})
    features = [name for name in old["features"] if name in new["features"]]
    aggregates = [name for name in old["data"]["aggregates"] if name in new["data"]["aggregates"]]

    def select(settings: Tree) -> Tree:
        data = settings["data"]
        return {
            "features": {
                name: _without_at_any_depth(settings["features"][name], _CHANGEABLE_FEATURE_KEYS)
                for name in features
            },
            "data": {
                "aggregates": {name: data["aggregates"][name] for name in aggregates},
                **{key: data[key] for key in ("refresh", "label_delay") if aggregates},
            },
            "tasks": {
                name: {key: task[key] for key in ("kind", "given")}
                for name, task in settings.get("tasks", {}).items()
            },
            "task_order": settings.get("task_order", []),
            "model": _without_at_any_depth(settings["model"], _CHANGEABLE_MODEL_KEYS),
            "train": {
                part: {"optimizer": settings["train"][part]["optimizer"]}
                for part in ("dense", "deep", "wide")
            },
        }

    return select(old), select(new)


def _without_at_any_depth(settings: Tree, keys: tuple[str, ...]) -> Tree:
    return {
        key: _without_at_any_depth(value, keys) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in keys
    }


def _exported_or_best_checkpoint(output: str) -> Checkpoint:
    """Returns the checkpoint that a run exported, or its best so far if it has no bundle."""
    bundle = Bundle.read(RunFolder(output).model_url)
    for checkpoint_set in CheckpointSet.all_in(output):
        checkpoints = checkpoint_set.checkpoints()
        for each in checkpoints:
            if bundle:
                is_wanted = (each.run, each.step) == (bundle.source["run"], bundle.source["step"])
            else:
                is_wanted = each.step == checkpoints[0].progress.best_step
            if is_wanted:
                return each
    raise UserError(
        f"{output} holds no trained model's checkpoint. Name the `output` of a run or of "
        "retraining; a bundle alone is not enough."
    )
