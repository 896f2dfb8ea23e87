"""Turns the plan that the check stage recorded into the inputs of the later stages."""

import copy
from dataclasses import dataclass, replace

from xdeepfm.configs.errors import RefusedError, UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.pipelines.artifacts.dataset import Ageing, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import require_whole
from xdeepfm.pipelines.artifacts.ledger import ALL, BODY, HELD_OUT, Input
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.versions import REFUSED, Day, Parent, Plan, Registry, Version
from xdeepfm.pipelines.resume import warm_start
from xdeepfm.pipelines.resume.datasets import with_stored_split
from xdeepfm.pipelines.resume.warm_start import TrainedModel
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.retraining.listings import planned_files
from xdeepfm.pipelines.retraining.warm_epochs import limit_epochs
from xdeepfm.pipelines.sources.raw_rows import TEST, TRAIN, UNUSED, VALID, FileSet

# For each part: the splits of the dataset that get a period's train, valid and test rows.
_DESTINATIONS = {
    ALL: (TRAIN, TRAIN, TRAIN),
    BODY: (TRAIN, VALID, TEST),
    HELD_OUT: (UNUSED, TRAIN, TRAIN),
}


class UncheckedError(UserError):
    """The date has no valid plan, so its check stage must run first."""


@dataclass
class Attempt:
    """One attempt to train a candidate for a date."""

    config: Config  # that of an ordinary run, whose output is the candidate's folder
    data_template: Data  # the user's `data` section, with `{date}` still in it
    registry: Registry
    day: Day
    plan: Plan
    warm_from: Version | None

    @classmethod
    def of(cls, config: Config, date: str) -> "Attempt | None":
        """Returns the date's planned attempt, or None if it is promoted, deferred or rolled back.

        Raises RefusedError if the date was refused, and UncheckedError if it has no valid plan.
        """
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
        require_same_current(registry, plan)

        run, warm_from = copy.deepcopy(with_registry_split(config, date)), None
        if plan.warm and plan.parent and not registry.verdict(plan.name):
            warm_from = registry.existing_version(plan.parent)
            run, _ = warm_start.with_inherited_values(
                run, TrainedModel.of_version(registry, plan.parent)
            )
        if plan.epochs:
            limit_epochs(run.train, plan.epochs, config.retrain)
        run.output = registry.folder(plan.name)
        run.data.train = days.with_date(config.data, date).train
        return cls(run, config.data, registry, day, plan, warm_from)

    def is_judged(self) -> bool:
        """Returns whether the gate has given its verdict, after which the dataset may be gone."""
        return self.registry.verdict(self.plan.name) is not None

    def parent(self) -> Parent | None:
        if self.warm_from is None:
            return None
        version, registry = self.warm_from, self.registry
        dataset = registry.dataset(version.plan.name)
        return Parent(registry.checkpoint(version), version.rows_seen, dataset)

    def parent_dataset(self) -> StoredDataset | None:
        """Returns the parent's dataset, without the scalers and edges that must be fitted again."""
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
        """Returns the lookups as the check stage left them, whatever `refresh` has done since."""
        url = folder_in(self.registry.output)
        draft = StoredLookups.read(url, draft=True)
        if draft is None and self.data_template.has_lookups:
            raise UserError(f"The lookups at {url} are gone. Run `--stage check` again.")
        return draft

    def files(self, date: str) -> FileSet:
        """Returns the last of a period's inputs. The plan's own date has only one."""
        return self._files_of([each for each in self.plan.inputs if each.period == date][-1])

    def sets(self) -> list[FileSet]:
        """Returns the files of all the plan's inputs, with the splits that their rows go to."""
        return list(map(self._files_of, self.plan.inputs))

    def _files_of(self, planned: Input) -> FileSet:
        files = planned_files(self.registry, self.data_template, planned)
        if self.warm_from and planned.counted == [BODY]:  # cut it where its own run did
            cuts = self.registry.dataset(self.warm_from.plan.name).cuts
            files.cuts = cuts.get(planned.period, [])
        to_count = tuple(part not in planned.counted for part in (BODY, HELD_OUT, HELD_OUT))
        return replace(files, destinations=_DESTINATIONS[planned.part], counted=to_count)


def with_registry_split(config: Config, date: str, announce: bool = False) -> Config:
    """Returns the config with the way of splitting rows that the output's earlier runs used."""
    registry = Registry(config.output)
    name = registry.current_name()
    if name is None and (day := registry.day(date)) and day.plan:
        name = day.plan.name
    dataset = StoredDataset.read(registry.dataset_url(name)) if name else None
    if dataset is None:
        return config
    return with_stored_split(config, dataset.data, config.output if announce else None)


def require_same_current(registry: Registry, plan: Plan) -> None:
    """Raises UncheckedError if another version has become current since the plan was made."""
    if registry.current_name() not in (plan.follows, plan.name):
        raise UncheckedError(
            f"The current version has changed since {plan.date} was checked, so nothing is "
            "promoted. Run the date again from `--stage check`."
        )
