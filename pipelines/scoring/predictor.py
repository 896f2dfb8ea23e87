"""A bundle, opened for scoring on one machine. It needs neither Spark nor TorchRec."""

import dataclasses
import functools
import logging
import math
import os
import sys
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
from xdeepfm.model.fields import InputLayout, Inputs
from xdeepfm.model.layers.gemm import Linear
from xdeepfm.model.native import build
from xdeepfm.model.network import Network
from xdeepfm.model.scoring import freeze, in_context
from xdeepfm.model.tasks import scores
from xdeepfm.pipelines.artifacts.bundle import NETWORK, TABLES, VOCABULARY, Bundle, find_bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.tables import StoredTable
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.features.bags import Encoded, EncodedRows, as_arrow
from xdeepfm.pipelines.features.encoder import Encoder, Names, search
from xdeepfm.pipelines.features.forest import Forest
from xdeepfm.pipelines.features.kinds.base import Counts, Learned
from xdeepfm.pipelines.lookups.online import ModelLookups
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.networks.build import build_network, task_specs
from xdeepfm.pipelines.networks.pooling import BATCH_ROWS, Pooling
from xdeepfm.pipelines.readers.records import ColumnRequest, Records
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
MOST_CONTEXTS = 8  # sets of context features for which a network is kept ready
Allowed = Collection[str | type]  # users' own models that may be run, as classes or by name


def read_as(data: Data, format: str) -> Data:
    """How to read input in a format, which need not be that of training."""
    if data.sql:  # the input has the query's columns, not those of the files that it read
        data = dataclasses.replace(data, columns=None)
    return data if format == data.format else dataclasses.replace(data, format=format, decimal=None)


def wanted_columns(bundle: Bundle, config: Config) -> ColumnRequest:
    """Those that a model reads of a row. The time is optional, and so is what a lookup can give."""
    data, columns = config.data, Encoder(config.features).columns()
    plan = LookupPlan(data, bundle.lookups.joined)
    lookups = plan.dependencies_of(columns)
    columns |= {name: each.setting for each in lookups for name in each.keys if name not in columns}
    optional = plan.outputs.intersection(columns)
    if any(each.reads_time for each in lookups) and data.time not in columns:
        columns[str(data.time)] = "data.time"
        optional |= {str(data.time)}
    return ColumnRequest(columns, data.label, optional)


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

    def __init__(
        self, url: str | Bundle, draft: StoredLookups | None = None, in_place: bool = False
    ) -> None:
        """`in_place` maps local files with no private copy, for a task that holds their lock."""
        self.bundle, self.arrays = _open(url, in_place)
        self.config = self.bundle.settings()
        fields = self.bundle.fields

        self.encoder = Encoder(self.config.features, self.config.tasks)
        self.wanted = wanted_columns(self.bundle, self.config)
        self.lookups = ModelLookups(self.bundle, self.config.data, draft, in_place)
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

    def predictions(self, rows: Encoded) -> dict[str, np.ndarray]:
        """`probability`, and each other task's probability or number."""
        raise NotImplementedError

    def predictions_in_context(
        self, rows: EncodedRows, context: EncodedRows, shared: frozenset[str]
    ) -> dict[str, np.ndarray]:
        """The features in `shared` are those of the context's one row, and `rows` has the rest."""
        repeated = as_arrow(context).take(np.zeros(len(rows), np.int64))
        for key, column in rows.columns.items():
            repeated = repeated.append_column(key, column.to_arrow())
        return self.predictions(repeated)


class Predictor(OpenBundle):
    def __init__(
        self,
        url: str | Bundle,
        kernels: Kernels | None = None,
        draft: StoredLookups | None = None,
        allow: Allowed = (),
        in_place: bool = False,
    ) -> None:
        super().__init__(url, draft, in_place)
        refuse_unnamed_class(self.bundle, allow)
        config, tasks = self.config, task_specs(self.config, self.bundle.task_infos)
        self.network = build_network(config.model, config.features, self.bundle.fields, 0, tasks)
        weights = {name: torch.tensor(values) for name, values in self.arrays[NETWORK].items()}
        try:
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights at {self.bundle.url} do not fit {config.model.name} as it is now. "
                f"Use the code that it was trained with. {' '.join(str(error).split())[:300]}"
            ) from None
        freeze(self.network, kernels)
        _prepare_process(self.network, kernels)
        self.layout, self.tables = self.network.input_layout(), self.arrays[TABLES]
        self._rows_of = {
            name: StoredTable.among(self.tables, name).rows for name in self.network.groups
        }
        self._pooling = Pooling(self.network, self._rows_of)
        self._for_context = functools.lru_cache(MOST_CONTEXTS)(self._prepare_context)
        self.shift = math.log(config.data.keep_negatives)  # undoes the down-sampling

    def predictions(self, rows: Encoded) -> dict[str, np.ndarray]:
        return self._named(self.scores(rows))

    def predictions_in_context(
        self, rows: EncodedRows, context: EncodedRows, shared: frozenset[str]
    ) -> dict[str, np.ndarray]:
        if self.forest or not rows.columns:
            return super().predictions_in_context(rows, context, shared)
        network, pooling = self._for_context(shared)
        return self._named(self._scores(network, pooling.batches(rows, context)))

    def logits(self, rows: Encoded) -> np.ndarray:
        """Of the main task."""
        return self.scores(rows)[:, 0]

    def scores(self, rows: Encoded) -> np.ndarray:
        """(B, T), as model/tasks.py gives them."""
        return self._scores(self.network, self.batches(rows))

    def batches(self, rows: Encoded) -> Iterator[dict[str, Tensor]]:
        """The network's inputs for encoded rows."""
        if not self.forest:
            return self._pooling.batches(rows)
        whole, leaves = as_arrow(rows), self.forest.leaves
        parts = (whole.slice(start, BATCH_ROWS) for start in range(0, len(whole), BATCH_ROWS))
        return (inputs for part in parts for inputs in self._pooling.batches(leaves(part)))

    def _scores(self, network: Network, batches: Iterable[Inputs]) -> np.ndarray:
        with torch.inference_mode():
            parts = list(map(network.outputs, batches)) or [torch.zeros(0, len(network.bias))]
            outputs = parts[0] if len(parts) == 1 else torch.cat(parts)
            return scores(outputs, network.tasks, self.shift).numpy()

    def _named(self, scored: np.ndarray) -> dict[str, np.ndarray]:
        found = {PROBABILITY: sigmoid(scored[:, 0])}
        for at, task in enumerate(self.network.tasks, 1):
            own = scored[:, at]
            found[task.name] = sigmoid(own) if task.is_binary else own.astype(np.float64)
        return found

    def _prepare_context(self, shared: frozenset[str]) -> tuple[Network, Pooling]:
        return in_context(self.network, shared), Pooling(self.network, self._rows_of, shared)


def _prepare_process(network: Network, kernels: Kernels | None) -> None:
    _use_one_thread_after_fork()
    # Building a kernel now spares the first request the wait.
    needed = {"cin" for module in network.modules() if isinstance(module, CIN)}
    needed |= {"sparse" for module in network.modules() if isinstance(module, Linear)}
    if kernels is None and not all(map(build.library, needed)):
        _say_that_kernels_are_missing()


@functools.cache
def _use_one_thread_after_fork() -> None:
    """A child has none of OpenMP's threads, and would wait for them for ever."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@functools.cache
def _say_that_kernels_are_missing() -> None:
    log.warning(
        "Scoring runs in plain PyTorch, which is slower: no C compiler with OpenMP works here, and "
        "%s has no kernels built for this processor. Install gcc, or copy that folder from a "
        "machine with the same processor.",
        build.cache_folder(),
    )


def _open(url: str | Bundle, in_place: bool) -> tuple[Bundle, dict[str, dict[str, np.ndarray]]]:
    """The bundle, and the arrays in each of its files. A mapped file outlives its removal."""
    bundle = url if isinstance(url, Bundle) else find_bundle(url)
    while True:
        try:
            return bundle, {name: bundle.arrays(name, in_place) for name in bundle.files}
        except DamagedError:
            opened, bundle = bundle, url if isinstance(url, Bundle) else find_bundle(url)
            if bundle == opened:  # or else an export replaced it just now
                raise
