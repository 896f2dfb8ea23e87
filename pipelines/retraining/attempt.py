"""A plan that the check stage recorded, as the later stages see it."""

import copy
from dataclasses import dataclass, replace

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines.artifacts.dataset import Ageing, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import require_whole
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.versions import REFUSED, Day, Parent, Plan, Registry, Version
from xdeepfm.pipelines.resume import warm_start
from xdeepfm.pipelines.resume.splits import with_stored_split
from xdeepfm.pipelines.resume.trained import TrainedModel
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.sources.raw_rows import TEST, TRAIN, UNUSED, VALID, FileSet

# Where a day's train, valid and test rows go, by the part of it that is trained on.
_DESTINATIONS = {
    "all": (TRAIN, TRAIN, TRAIN),
    "body": (TRAIN, VALID, TEST),
    "held": (UNUSED, TRAIN, TRAIN),
}


class UncheckedError(UserError):
    """The date has no plan that can be followed."""


@dataclass
class Attempt:
    config: Config  # of an ordinary run, in the candidate's folder
    dated: Data  # as the user gave it, with `{date}`
    registry: Registry
    day: Day
    plan: Plan
    warm_from: Version | None

    @classmethod
    def of(cls, config: Config, date: str) -> "Attempt | None":
        """None if the date has been promoted, or rolled back. A refusal is raised again."""
        registry = Registry(config.output)
        day = registry.day(date)
        if day and (day.faults or day.outcome == REFUSED):
            raise RefusedError(
                f"{date} was refused: {'; '.join(day.faults or day.reasons)}. The current model "
                "stays."
            )
        if day and day.outcome:
            return None
        if not (day and day.plan):
            raise UncheckedError(f"{date} has not been checked. Run `--stage check` first.")
        plan = day.plan
        _require_same_current(registry, plan)

        own, warm_from = copy.deepcopy(with_folders_split(config, date)), None
        if plan.warm and plan.parent and not registry.verdict(plan.name):
            warm_from = registry.existing_version(plan.parent)
            own, _ = warm_start.inherited(own, TrainedModel.of_version(registry, plan.parent))
        if plan.epochs:
            # Further passes mostly fit the newest day and forget the others. But an effect that
            # the parent never found takes several, at the full rate, and then shows clearly.
            train = own.train
            train.epochs = plan.epochs
            if plan.epochs > 1:
                train.patience, train.plateau_factor, train.eval_steps = plan.epochs, 1.0, None
                train.least_gain = max(train.least_gain, config.retrain.warm_gain)
        own.output, own.data.train = registry.folder(plan.name), days.dated(config.data, date).train
        return cls(own, config.data, registry, day, plan, warm_from)

    def require_same_current(self) -> None:
        _require_same_current(self.registry, self.plan)

    def is_judged(self) -> bool:
        """The gate has written its verdict, so the earlier stages' work is done and may be gone."""
        return self.registry.verdict(self.plan.name) is not None

    def parent(self) -> Parent | None:
        if self.warm_from is None:
            return None
        version, registry = self.warm_from, self.registry
        dataset = registry.dataset(version.plan.name)
        return Parent(registry.checkpoint(version), version.rows_seen, dataset)

    def parent_dataset(self) -> StoredDataset | None:
        """Without the scalers and edges that are to be fitted anew."""
        if self.warm_from is None:
            return None
        dataset = self.registry.dataset(self.warm_from.plan.name)
        remedy = "Restore it, roll back, or run the date again with --rebuild."
        require_whole(dataset, [*dataset.vocabulary, *dataset.freed.values()], remedy)
        for name, feature in dataset.features.items():
            if feature.kind == "numeric" and (feature.column or name) in self.plan.refitted:
                dataset.fields[name].fitted = None
        return dataset

    def ageing(self) -> Ageing:
        settings = self.config.retrain
        return Ageing(self.plan.new_days, settings.half_life_days, settings.evict_days)

    def lookups(self) -> StoredLookups | None:
        """As the check stage left them, whatever `refresh` has done since."""
        url = folder_in(self.registry.output)
        draft = StoredLookups.read(url, draft=True)
        if draft is None and self.dated.has_lookups:
            raise UserError(f"The lookups at {url} are gone. Run `--stage check` again.")
        return draft

    def files(self, date: str) -> FileSet:
        files = days.fetched(
            self.registry.output, self.dated, date, self.config.retrain.checks.marker
        )
        if files.stamp() != self.plan.stamps[date]:
            raise UserError(
                f"The files for {date} have changed since they were checked. Run the date again "
                "from the start."
            )
        before = self.plan.counted.get(date, [])
        counted = tuple(part not in before for part in ("body", "held", "held"))
        return replace(files, destinations=_DESTINATIONS[self.plan.days[date]], counted=counted)


def with_folders_split(config: Config, date: str, says_so: bool = False) -> Config:
    """Returns the config with the split that its folder's days have had."""
    registry = Registry(config.output)
    name = registry.current_name()
    if name is None and (day := registry.day(date)) and day.plan:
        name = day.plan.name
    dataset = StoredDataset.read(registry.dataset_url(name)) if name else None
    if dataset is None:
        return config
    return with_stored_split(config, dataset.data, config.output if says_so else None)


def _require_same_current(registry: Registry, plan: Plan) -> None:
    if registry.current_name() not in (plan.follows, plan.name):
        raise UncheckedError(
            f"The current version has changed since {plan.date} was checked, so nothing is "
            "promoted. Run the date again from `--stage check`."
        )
