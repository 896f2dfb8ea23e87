"""A bundle, opened for scoring on one machine. It needs neither Spark nor TorchRec."""

import dataclasses
import functools
import math
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import is_own_model
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.model.cin.kernels import Kernels
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.fields import DENSE, InputLayout, TableGroup
from xdeepfm.model.tasks import scores
from xdeepfm.pipelines.artifacts.bundle import NETWORK, TABLES, VOCABULARY, Bundle, find_bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.features.bags import dense_values
from xdeepfm.pipelines.features.encoder import Encoder, Names, search
from xdeepfm.pipelines.features.forest import Forest
from xdeepfm.pipelines.features.kinds.base import Counts, Learned
from xdeepfm.pipelines.io import storage
from xdeepfm.pipelines.io.readers.records import Array, Records, Wanted
from xdeepfm.pipelines.io.storage import DamagedError
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.networks import build_network, group_lookups, task_specs
from xdeepfm.pipelines.scoring.lookups import ModelLookups

BATCH_VALUES = 2**21  # of pooled vectors
BATCH_ROWS = 4096
Allowed = Collection[str | type]  # users' own models that may be run, as classes or by name


def read_as(data: Data, format: str) -> Data:
    """How to read input in a format, which need not be that of training."""
    if data.sql:  # the input has the query's columns, not those of the files that it read
        data = dataclasses.replace(data, columns=None)
    return data if format == data.format else dataclasses.replace(data, format=format, decimal=None)


def wanted_columns(bundle: Bundle, config: Config) -> Wanted:
    """Those that a model reads of a row. The time is optional, and so is what a lookup can give."""
    data, columns = config.data, Encoder(config.features).columns()
    plan = LookupPlan(data, bundle.lookups.joined)
    lookups = plan.behind(columns)
    columns |= {name: each.setting for each in lookups for name in each.keys if name not in columns}
    optional = plan.outputs.intersection(columns)
    if any(each.needs_time for each in lookups) and data.time not in columns:
        columns[str(data.time)] = "data.time"
        optional |= {str(data.time)}
    return Wanted(columns, data.label, optional)


def refuse_unnamed_class(bundle: Bundle, allow: Allowed) -> None:
    """A bundle may have come from anyone, and to import a module is to run it."""
    name = bundle.config["model"]["name"]
    if not is_own_model(name) or name in allow:
        return
    module, _, class_name = name.partition(":")
    imported = vars(sys.modules[module]).get(class_name) if module in sys.modules else None
    if not (isinstance(imported, type) and imported in allow):
        raise UserError(
            f"The model at {bundle.url} is of the class {name!r}, and a model never imports code "
            "by its own say. If you trust that class, name it: --allow on the command line, "
            "allow= in Python, or retrain.allow in a config."
        )


class OpenBundle:
    """Encodes rows as its training did. Its arrays stay on disk, memory-mapped."""

    layout: InputLayout

    def __init__(self, url: str, draft: StoredLookups | None = None) -> None:
        self.bundle, self.arrays = _open(url)
        self.config = self.bundle.settings()
        fields = self.bundle.fields

        self.encoder = Encoder(self.config.features, self.config.tasks)
        self.wanted = wanted_columns(self.bundle, self.config)
        self.lookups = ModelLookups(self.bundle, self.config.data, draft)
        vocabulary = self.arrays[VOCABULARY]
        self.learned = Learned(
            fitted={name: info.fitted for name, info in fields.items() if info.fitted},
            lookup=functools.partial(search, vocabulary["keys"], vocabulary["ids"]),
            is_whole=True,
        )
        self.forest = Forest(self.bundle.forest) if self.bundle.forest else None
        self.counts = {name: Counts() for name in fields}  # of the rows that it has encoded

    def encode(self, records: Records, data: Data) -> pa.RecordBatch:
        """The readable rows, as a dataset's shards would hold them."""
        data = self.own_settings(data)
        parsed = self.encoder.parse(self.with_lookups(records, data), data)
        rows = pa.record_batch(self.encoder.encode(parsed, self.learned))
        if records.problems:
            rows = rows.filter(records.readable())
        self.count(rows, self.counts)
        return rows

    def own_settings(self, data: Data) -> Data:
        """`data` says how the input is spelt. What its cells mean is this model's affair."""
        keys = ("missing", "time", "time_format", "aggregates")
        return dataclasses.replace(data, **{key: getattr(self.config.data, key) for key in keys})

    def with_lookups(self, records: Records, data: Data, features: Names = None) -> Records:
        if not self.config.data.has_lookups:
            return records

        def absent(name: str) -> UserError:
            return UserError(f"The rows have no column {name!r}, which the model's lookups need.")

        return self.lookups.added(records, data, self.encoder.columns(features), absent)

    def count(self, rows: pa.RecordBatch, features: Iterable[str]) -> None:
        for name in features:
            self.counts[name].add(self.encoder.kinds[name].count(name, rows))

    def take_counts(self) -> dict[str, Counts]:
        """Those since the last call."""
        counts, self.counts = self.counts, {name: Counts() for name in self.counts}
        return counts

    def predictions(self, rows: pa.RecordBatch) -> dict[str, Array]:
        """`probability`, and each other task's probability or number."""
        raise NotImplementedError


class Predictor(OpenBundle):
    def __init__(
        self,
        url: str,
        kernels: Kernels | None = None,
        draft: StoredLookups | None = None,
        allow: Allowed = (),
    ) -> None:
        super().__init__(url, draft)
        refuse_unnamed_class(self.bundle, allow)
        config, tasks = self.config, task_specs(self.config, self.bundle.task_infos)
        self.network = build_network(config.model, config.features, self.bundle.fields, 0, tasks)
        self.network.eval()
        weights = {name: torch.tensor(values) for name, values in self.arrays[NETWORK].items()}
        try:
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights at {self.bundle.url} do not fit {config.model.name} as it is now. "
                f"Use the code that it was trained with. {' '.join(str(error).split())[:300]}"
            ) from None
        for module in self.network.modules():
            if isinstance(module, CIN):
                module.kernels = kernels
                module.freeze()
        self.layout, self.tables = self.network.input_layout(), self.arrays[TABLES]
        self.first_rows = {name: _first_rows(group) for name, group in self.network.groups.items()}
        self.shift = math.log(config.data.keep_negatives)  # undoes the down-sampling

    def predictions(self, rows: pa.RecordBatch) -> dict[str, Array]:
        main, *others = self.scores(rows).T
        found = {PROBABILITY: sigmoid(main)}
        for task, own in zip(self.network.tasks, others, strict=True):
            found[task.name] = sigmoid(own) if task.is_binary else own.astype(np.float64)
        return found

    def logits(self, rows: pa.RecordBatch) -> Array:
        """Of the main task."""
        return self.scores(rows)[:, 0]

    @torch.inference_mode()
    def scores(self, rows: pa.RecordBatch) -> Array:
        """(B, T), as model/tasks.py gives them."""
        none = torch.zeros(0, len(self.network.bias))
        outputs = torch.cat([none, *map(self.network.outputs, self.batches(rows))])
        return scores(outputs, self.network.tasks, self.shift).numpy()

    def batches(self, rows: pa.RecordBatch) -> Iterator[dict[str, Tensor]]:
        """The network's inputs for encoded rows."""
        width = sum(group.width * len(group.lookups()) for group in self.network.groups.values())
        step = max(1, min(BATCH_ROWS, BATCH_VALUES // max(1, width)))
        return (self._inputs(rows.slice(start, step)) for start in range(0, len(rows), step))

    def _inputs(self, rows: pa.RecordBatch) -> dict[str, Tensor]:
        if self.forest:
            rows = self.forest.leaves(rows)
        inputs = {DENSE: torch.from_numpy(dense_values(rows, self.layout.dense_widths))}
        for name, group in self.network.groups.items():
            inputs[name] = self._pool(name, group, rows)
        return inputs

    def _pool(self, name: str, group: TableGroup, rows: pa.RecordBatch) -> Tensor:
        """(B, lookups, width)"""
        bags = group_lookups(rows, group)
        first_rows = [self.first_rows[name][member.name] for member in group.lookups().values()]
        ids = bags.ids + np.repeat(first_rows, bags.lengths.sum(1))
        pooled = torch.nn.functional.embedding_bag(
            torch.arange(len(ids)),
            torch.from_numpy(self.tables[name].take(ids, 0)),
            offsets=torch.from_numpy(np.append(0, np.cumsum(bags.lengths))),
            mode="sum",
            per_sample_weights=torch.from_numpy(bags.weights),
            include_last_offset=True,
        )
        return pooled.view(len(first_rows), len(rows), -1).transpose(0, 1)


def _open(url: str) -> tuple[Bundle, dict[str, dict[str, Array]]]:
    """The bundle, and the arrays in each of its files. A mapped file outlives its removal."""
    bundle = find_bundle(url)
    while True:
        try:
            if storage.local_path(bundle.url):
                return bundle, {name: bundle.arrays(name, None) for name in bundle.files}
            with tempfile.TemporaryDirectory(prefix="xdeepfm-model-") as downloads:
                return bundle, {name: bundle.arrays(name, downloads) for name in bundle.files}
        except DamagedError:
            opened, bundle = bundle, find_bundle(url)
            if bundle == opened:  # or else an export replaced it just now
                raise


def _first_rows(group: TableGroup) -> dict[str, int]:
    """Where each field's table starts. A group's tables are stored end to end."""
    first_rows: dict[str, int] = {}
    start = 0
    for members in group.tables().values():
        first_rows |= {member.name: start for member in members}
        start += members[0].rows
    return first_rows
