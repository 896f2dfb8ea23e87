"""A finished model in a folder: its checkpoint, and the dataset of its ids."""

from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint, CheckpointSet
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Parent, Registry


@dataclass
class TrainedModel:
    dataset: StoredDataset
    checkpoint: Checkpoint

    @classmethod
    def of_version(cls, registry: Registry, name: str) -> "TrainedModel":
        return cls(registry.dataset(name), registry.checkpoint(registry.existing_version(name)))

    @classmethod
    def open(cls, url: str) -> "TrainedModel":
        """The current version there, or the run's exported weights, or else its best so far."""
        if current := Registry(url).current_name():
            return cls.of_version(Registry(url), current)
        checkpoint = _checkpoint(url)
        saved = (RunFolder(url).read_config() or {}).get("dataset", {}).get("url")
        for place in filter(None, [storage.join(url, "dataset"), saved]):
            dataset = StoredDataset.read(place)
            if dataset and dataset.fingerprint == checkpoint.settings["dataset"]:
                return cls(dataset, checkpoint)
        raise UserError(
            f"The dataset that {url} was trained on is gone or has been built again, and only it "
            f"has the ids' values. It was at {saved or storage.join(url, 'dataset')}"
        )

    def as_parent(self) -> Parent:
        rows = self.checkpoint.progress.earlier_rows + self.dataset.splits["train"].rows
        return Parent(self.checkpoint, rows, self.dataset)


def _checkpoint(url: str) -> Checkpoint:
    bundle = Bundle.read(RunFolder(url).model_url)
    for series in CheckpointSet.all_in(url):
        checkpoints = series.checkpoints()
        for each in checkpoints:
            if bundle:
                is_wanted = (each.run, each.step) == (bundle.source["run"], bundle.source["step"])
            else:
                is_wanted = each.step == checkpoints[0].progress.best_step
            if is_wanted:
                return each
    raise UserError(
        f"{url} holds no trained model's checkpoint. Name the `output` of a run or of retraining; "
        "a bundle alone is not enough."
    )
