"""Checkpoints' folders and manifests. It needs no torch: tensors.py has the tensors' files."""

import dataclasses
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.storage import DamagedError, Json, ownership

log = logging.getLogger(__name__)
FORMAT = ManifestFormat("checkpoint", 1)


@dataclass
class Progress:
    """How far training has come. The data's position and the random state follow from `step`."""

    step: int = 0
    rate: float = 1.0  # multiplies the learning rates
    best_step: int = 0
    best_score: float | None = None
    misses: int = 0  # validations since the best
    validated_step: int = 0
    loss: float = 0.0  # summed over the rows since then
    earlier_steps: int = 0  # of the models that this one was warm-started from
    earlier_rows: int = 0  # that they were trained on
    seconds: dict[str, float] = field(default_factory=dict)
    history: list[Json] = field(default_factory=list)  # an entry for each validation
    curve: list[list[float]] = field(default_factory=list)  # last step, summed loss, and rows
    fused: bool | None = None  # whether the CIN runs on its fused kernels


@dataclass
class Checkpoint:
    url: str
    settings: Json  # everything that decides the weights at a given step
    progress: Progress
    files: dict[str, int]  # CRC-32 by name

    @classmethod
    def read(cls, url: str) -> "Checkpoint | None":
        """None if it is unfinished, or its manifest is damaged."""
        try:
            content = FORMAT.read(url)
        except DamagedError:
            content = {}
        if content is None:
            return None
        if content.pop("checksum", None) != storage.fingerprint(content):
            log.warning("The checkpoint %s has a damaged manifest, and is passed over.", url)
            return None
        return cls(url, content["settings"], Progress(**content["progress"]), content["files"])

    def write_manifest(self) -> None:
        content = {
            "settings": self.settings,
            "progress": dataclasses.asdict(self.progress),
            "files": self.files,
        }
        FORMAT.write(self.url, {**content, "checksum": storage.fingerprint(content)})

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def run(self) -> str:
        """What a bundle and a run's results know their checkpoints by."""
        return storage.fingerprint(self.settings)

    def damaged(self, share: int = 0, shares: int = 1) -> list[str]:
        """Which files, of one share of them, are not as they were written."""
        names = sorted(self.files)[share::shares]
        return [
            name
            for name in names
            if storage.checksum(storage.join(self.url, name)) != self.files[name]
        ]


@dataclass(frozen=True)
class CheckpointSet:
    """The checkpoints of one training. One that is to replace it gets the next generation."""

    output: str
    generation: int = 1

    @classmethod
    def all_in(cls, output: str) -> list["CheckpointSet"]:
        """Newest first. The first generation is always listed, though it may be empty."""
        found = ownership.generations(storage.join(output, "checkpoints"))
        return [cls(output, generation) for generation in found]

    def folder(self, name: str) -> str:
        """This training's part of `checkpoints` or of `tensorboard`."""
        path = ownership.generation_path(self.generation)
        return storage.join(self.output, name, path).rstrip("/")

    def url(self, step: int) -> str:
        return storage.join(self.folder("checkpoints"), f"step-{step:09}")

    def steps(self) -> list[int]:
        """Newest first, whole or not."""
        names = storage.names(self.folder("checkpoints"))
        steps = (int(name[5:]) for name in names if re.fullmatch(r"step-\d{9,}", name))
        return sorted(steps, reverse=True)

    def checkpoints(self) -> list[Checkpoint]:
        """Those that have a manifest, newest first."""
        found = (Checkpoint.read(self.url(step)) for step in self.steps())
        return [checkpoint for checkpoint in found if checkpoint]

    def remove(self, chosen: Callable[[int], bool]) -> None:
        for step in filter(chosen, self.steps()):
            ownership.remove(self.url(step), layouts.CHECKPOINT)

    def remove_earlier_generations(self) -> None:
        for name, layout in (("checkpoints", layouts.CHECKPOINTS), ("tensorboard", layouts.CURVES)):
            ownership.remove(storage.join(self.output, name), layout, keep=self._is_not_earlier)

    def _is_not_earlier(self, path: str) -> bool:
        match = re.match(r"generation-(\d+)/", path)
        return (int(match[1]) if match else 1) >= self.generation
