"""Opens what a config has already built and trained, from which a larger run is estimated."""

import functools
import math
import re
from dataclasses import dataclass, replace

import yaml

from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.schema import Config
from xdeepfm.configs.stored import stored_config
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.run import RunFolder, TrainingRecord
from xdeepfm.pipelines.artifacts.usage import ExportUsage, PreprocessUsage, read_preprocess_usage
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.networks.build import with_widths
from xdeepfm.pipelines.planning import growth
from xdeepfm.pipelines.resume import datasets
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.training.distributed.sizing import SizedModel, vocabulary_limits

# The stored counts tell what other values of these keys would give.
_LIMIT = re.compile(r"\.(min_count|max_size|shard_rows) is ")
NOTABLE_TURNOVER = 0.1  # the share of validation values that are new, beyond what chance explains


@dataclass(frozen=True)
class SmallTraining:
    config: Config  # as it was trained
    record: TrainingRecord


@dataclass(frozen=True)
class SmallRun:
    config: Config
    dataset: StoredDataset
    preprocessing: PreprocessUsage | None
    training: SmallTraining | None  # None unless this model has been trained on the dataset
    export: ExportUsage | None

    @classmethod
    def open(cls, config: Config) -> "SmallRun | None":
        """Returns None if the config has no dataset. Its input files may be other ones.

        Of a retraining output, this opens the newest version that was trained from scratch.
        """
        registry, folder = Registry(config.output), RunFolder(config.output)
        if versions := list(registry.versions().values()):
            name = max(reversed(versions), key=lambda version: not version.plan.warm).plan.name
            dataset, folder = registry.dataset(name), RunFolder(registry.folder(name))
        elif stored := StoredDataset.read(config.dataset_url):
            dataset = stored
        else:
            return None
        reasons = datasets.settings_differences(
            dataset, datasets.with_stored_split(config, dataset.data)
        )
        if reasons := [reason for reason in reasons if not _LIMIT.search(reason)]:
            raise datasets.mismatch(dataset.url, reasons)

        training, record, tree = None, folder.read_training(), folder.read_config()
        if record and "usage" in record and tree:
            trained = stored_config(tree)
            steps = Schedule(trained.train, dataset.splits["train"].rows).steps_per_epoch
            model = yaml.safe_load(dump_config(config))["model"]  # without other models' options
            if steps == record["steps_per_epoch"] and model == tree["model"]:
                training = SmallTraining(trained, record)
        return cls(config, dataset, read_preprocess_usage(dataset), training, folder.read_export())

    @property
    def rows(self) -> int:
        """The number of rows in the log."""
        return self.dataset.rows.get("before_sql", self.dataset.rows["read"])

    @functools.cached_property
    def _spectra(self) -> dict[str, growth.Spectrum]:
        return growth.read_spectra(self.dataset)

    def model(self, scale: float = 1) -> SizedModel:
        """Returns the model with the tables that `scale` times the rows would give it."""
        dataset, sizes = self.dataset, {}
        encoder = Encoder(dataset.features)
        is_same = scale == 1 and not datasets.settings_differences(dataset, self.config)
        # A warm start's counts are of more than its own rows, so they predict nothing.
        for table in () if is_same or dataset.parent else encoder.vocabularies():
            min_count, max_size = vocabulary_limits(self.config, table)
            spectrum, stored = self._spectra[table], dataset.fields[table].table_rows - FIRST_ID
            # Such as values that have a pretrained vector.
            guaranteed = max(0, stored - growth.frequent_values(spectrum, self._min_count(table)))
            values = guaranteed + growth.frequent_values(spectrum, min_count, scale)
            most = min(max_size, max(stored, encoder.kinds[table].most_values))
            sizes[table] = FIRST_ID + min(most, round(values))
        fields = {
            name: replace(
                info, table_rows=info.table_rows and sizes.get(info.table, info.table_rows)
            )
            for name, info in dataset.fields.items()
        }
        return SizedModel(self.config, with_widths(dataset.features, self.config.widths), fields)

    def distinct_growth(self, scale: float) -> float:
        """Returns the factor by which the distinct values grow. The dataset stores them all."""
        now, then = (
            sum(growth.frequent_values(spectrum, 1, times) for spectrum in self._spectra.values())
            for times in (1, scale)
        )
        return then / now if now and not self.dataset.parent else 1

    def turnover(self) -> dict[str, float]:
        """Returns the share of new validation values, for the features whose values come and go.

        If a feature's values arrived at steady rates, the Good-Turing estimate would explain it.
        """
        shares, noise = {}, 2 / math.sqrt(self.dataset.splits["valid"].rows)
        for table, spectrum in filter(lambda each: each[1], self._spectra.items()):
            info, min_count = self.dataset.fields[table], self._min_count(table)
            if info.table_rows - FIRST_ID < growth.frequent_values(spectrum, min_count):
                continue  # `max_size` has made more values unknown
            cells = {count: count * values for count, values in spectrum.items()}
            rare = sum(cells[count] for count in cells if count <= min_count) / sum(cells.values())
            share = info.unknown_rate["valid"]
            if share - rare > NOTABLE_TURNOVER + noise:
                shares[table] = share
        return shares

    def _min_count(self, table: str) -> int:
        stored = self.dataset.features[table].min_count
        return stored or int(self.dataset.settings["dataset"]["min_count"])
