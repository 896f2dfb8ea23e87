"""The folders and manifests of checkpoints. tensors.py, which needs torch, handles the tensors."""

import dataclasses
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from xdeepfm.configs.syntax import Tree
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, owned
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.storage import DamagedError, ownership

log = logging.getLogger(__name__)
FORMAT = ManifestFormat("checkpoint", 2)
CHANGES = "changes.arrow"  # the only file of a checkpoint that inherits


class ModelSettings(TypedDict):
    """The parts of a config that, with the dataset, determine the weights at a given step."""

    seed: int
    model: Tree
    train: Tree
    task_weights: NotRequired[dict[str, float]]
    widths: NotRequired[dict[str, int]]  # each `features.NAME.dim` that is set


class RunSettings(ModelSettings):
    dataset: str  # the dataset's fingerprint


class Validation(TypedDict):
    """The result of one validation. A ranking metric is present only if it is `train.monitor`."""

    step: int
    epoch: float
    rate: float  # the factor on the learning rates
    train_logloss: float  # since the previous validation
    valid_auc: float | None  # None if the rows have only one class
    valid_logloss: float
    valid_gauc: NotRequired[float]
    valid_ndcg: NotRequired[float]
    valid_mrr: NotRequired[float]
    valid_hit_rate: NotRequired[float]


@dataclass
class Progress:
    """How far training has come. `step` determines the next batch and the random state."""

    step: int = 0
    rate: float = 1.0  # the factor on the learning rates
    best_step: int = 0
    best_score: float | None = None
    misses: int = 0  # validations since the best one
    validated_step: int = 0  # the step of the latest validation
    loss: float = 0.0  # summed over the rows since that validation
    earlier_steps: int = 0  # taken by the models that this one was warm-started from
    earlier_rows: int = 0  # that those models were trained on
    seconds: dict[str, float] = field(default_factory=dict)  # by activity
    history: list[Validation] = field(default_factory=list)
    curve: list[list[float]] = field(default_factory=list)  # [last step, summed loss, rows] each
    fused: bool | None = None  # whether the CIN runs on its fused kernels


@dataclass
class Checkpoint:
    url: str
    settings: RunSettings
    progress: Progress
    files: dict[str, int]  # CRC-32 by file name
    inherited: list[chains.Link] = field(default_factory=list)  # empty if it is stored whole

    @classmethod
    def read(cls, url: str) -> "Checkpoint | None":
        """Returns None if the checkpoint is unfinished, or if its manifest is damaged."""
        try:
            content = FORMAT.read(url)
        except DamagedError:
            content = {}
        if content is None:
            return None
        if content.pop("checksum", None) != storage.fingerprint(content):
            log.warning("The checkpoint %s has a damaged manifest, and is skipped.", url)
            return None
        progress, links = Progress(**content["progress"]), content.get("inherited", [])
        return cls(url, content["settings"], progress, content["files"], chains.read_links(links))

    def write_manifest(self) -> None:
        content = {
            "settings": self.settings,
            "progress": dataclasses.asdict(self.progress),
            "files": self.files,
            "inherited": [[dataclasses.asdict(file) for file in link] for link in self.inherited],
        }
        FORMAT.write(self.url, {**content, "checksum": storage.fingerprint(content)})

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def run(self) -> str:
        """The fingerprint of the training run, which its bundle and its metrics also record."""
        return storage.fingerprint(self.settings)

    def inherited_urls(self) -> list[str]:
        """Returns the files of earlier versions that this checkpoint needs."""
        return chains.urls(self.inherited, self.url)

    def damaged(self, share: int = 0, shares: int = 1) -> list[str]:
        """Returns the paths of the damaged files, own or inherited, from the checkpoint's folder.

        Each of several ranks can check one share.
        """
        inherited = {file.path: file for link in self.inherited for file in link}

        def is_damaged(path: str) -> bool:
            if path in self.files:
                return storage.checksum(storage.join(self.url, path)) != self.files[path]
            try:
                inherited[path].listed(self.url).verify()
            except DamagedError:
                return True
            return False

        return list(filter(is_damaged, [*sorted(self.files), *inherited][share::shares]))

    def damage_error(self, path: str) -> DamagedError:
        """Returns the error for a path that `damaged` has found."""
        url = chains.resolve(self.url, path)
        if path not in self.files:
            remedy = chains.remedy(url)
        elif chains.version_of(url):
            remedy = "Roll back, or add --rebuild."
        else:
            remedy = "Restore it, or train that model again."
        return DamagedError(f"{url} is damaged or gone. {remedy}")

    def remove_unlisted_files(self) -> None:
        listed = {storage.MANIFEST, *self.files}
        ownership.remove(self.url, owned.CHECKPOINT, keep=listed.__contains__)


@dataclass(frozen=True)
class CheckpointSet:
    """The checkpoints of one training run. A run that will replace it gets the next generation."""

    output: str
    generation: int = 1

    @classmethod
    def all_in(cls, output: str) -> list["CheckpointSet"]:
        """Returns the sets, newest first. The first generation is listed even if it is empty."""
        found = ownership.generations(storage.join(output, "checkpoints"))
        return [cls(output, generation) for generation in found]

    def folder(self, name: str) -> str:
        """Returns this generation's folder within `checkpoints` or `tensorboard`."""
        path = ownership.generation_path(self.generation)
        return storage.join(self.output, name, path).rstrip("/")

    def url(self, step: int) -> str:
        return storage.join(self.folder("checkpoints"), f"step-{step:09}")

    def steps(self) -> list[int]:
        """Returns the steps that have a folder, complete or not, newest first."""
        names = storage.names(self.folder("checkpoints"))
        steps = (int(name[5:]) for name in names if re.fullmatch(r"step-\d{9,}", name))
        return sorted(steps, reverse=True)

    def checkpoints(self) -> list[Checkpoint]:
        """Returns the checkpoints that have a valid manifest, newest first."""
        found = (Checkpoint.read(self.url(step)) for step in self.steps())
        return [checkpoint for checkpoint in found if checkpoint]

    def remove(self, chosen: Callable[[int], bool]) -> None:
        """Removes the checkpoint of each step that `chosen` accepts."""
        for step in filter(chosen, self.steps()):
            ownership.remove(self.url(step), owned.CHECKPOINT)

    def remove_earlier_generations(self) -> None:
        for name, paths in (("checkpoints", owned.CHECKPOINTS), ("tensorboard", owned.CURVES)):
            ownership.remove(storage.join(self.output, name), paths, keep=self._is_not_earlier)

    def _is_not_earlier(self, path: str) -> bool:
        match = re.match(r"generation-(\d+)/", path)
        return (int(match[1]) if match else 1) >= self.generation
